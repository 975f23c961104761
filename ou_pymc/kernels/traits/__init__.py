"""Multivariate kernels: scalar models if a change of basis decouples the traits, else the vector model."""
