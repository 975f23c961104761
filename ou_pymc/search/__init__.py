"""Stepwise search for shifts in the optimum."""
