"""The linear Gaussian tree model with a vector state."""
