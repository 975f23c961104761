"""Samplers for optima that are shared across traits or across lineages."""
