"""Batch computations that share one runner: bootstraps, power analysis, simulation studies and per-trait fits."""
