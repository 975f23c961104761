"""Evolutionary processes: their parameters, and the quantities and findings particular to each."""
