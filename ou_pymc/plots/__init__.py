"""Matplotlib plots. Each takes `ax` (axes, an array of axes, or an empty Figure) and returns the axes used."""

from ou_pymc.plots.checks import plot_adequacy, plot_comparison, plot_sensitivity
from ou_pymc.plots.estimates import plot_optima, plot_prior_posterior, plot_prior_predictive, plot_surface
from ou_pymc.plots.regression import plot_regression
from ou_pymc.plots.studies import plot_monte_carlo, plot_power, plot_study
from ou_pymc.plots.traits import plot_correlations, plot_morphospace, plot_shared_optima
from ou_pymc.plots.trees import plot_data, plot_history, plot_phenogram, plot_rates, plot_shifts

__all__ = [
    "plot_adequacy",
    "plot_comparison",
    "plot_correlations",
    "plot_data",
    "plot_history",
    "plot_monte_carlo",
    "plot_morphospace",
    "plot_optima",
    "plot_phenogram",
    "plot_power",
    "plot_prior_posterior",
    "plot_prior_predictive",
    "plot_rates",
    "plot_regression",
    "plot_sensitivity",
    "plot_shared_optima",
    "plot_shifts",
    "plot_study",
    "plot_surface",
]
