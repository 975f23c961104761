"""Shifts and jumps under the multivariate likelihood, and optima that lineages share."""
