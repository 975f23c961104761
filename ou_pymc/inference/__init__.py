"""Bayesian and maximum-likelihood fits, independent of the model family."""
