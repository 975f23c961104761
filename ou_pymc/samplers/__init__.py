"""Model-independent sampling algorithms."""
