"""Discrete states that evolve along the branches, and their history given a trait."""
