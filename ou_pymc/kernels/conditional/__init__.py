"""Multivariate kernels conditional on one draw of the shifts or jumps, for the PyMC model."""
