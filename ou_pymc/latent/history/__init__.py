"""The sampled history of the regimes."""
