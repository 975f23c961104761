"""Shifts and jumps of one trait, whose sizes are marginalized."""
