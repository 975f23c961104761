"""The relaxed model for a regression: shifts in its intercept and, optionally, in its slopes."""
