"""Regression of a trait on predictors that are uncertain or drive its optimum, or with regime-specific slopes."""
