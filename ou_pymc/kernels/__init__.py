"""Numba recursions over plain arrays, independent of names, files and PyMC."""
