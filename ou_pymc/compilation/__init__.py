"""Compiling, caching and linking kernels. Only this package uses the private interfaces of Numba and llvmlite."""
