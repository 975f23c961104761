"""Plots of simulation studies: the Monte Carlo test, power, and the figures of Cressler, Butler and King (2015)."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize, TwoSlopeNorm

from ou_pymc.errors import InputError
from ou_pymc.plots.style import (
    BLUE,
    DARK_GREY,
    GREY,
    SMALL_FONT_SIZE,
    PlotTarget,
    add_heading,
    escape_text,
    resolve_axes,
)
from ou_pymc.studies.bootstrap import MonteCarlo
from ou_pymc.studies.cressler import MODELS, PARAMETER_RANGE
from ou_pymc.studies.findings import Study
from ou_pymc.studies.power import Power

PANEL_TIP_COUNTS, PANEL_EVENNESS = (10, 30, 50), (0.6, 0.8, 1.0)
# The response variable and title of each of the paper's Figures 3 to 6.
RESPONSES = {
    3: ("power", "Power: the chance that OU3 wins"),
    4: ("theta_C", "Relative error of the optimum of regime C"),
    5: ("eta", "Relative error of eta"),
    6: ("phi", "Relative error of phi"),
}


def plot_monte_carlo(result: MonteCarlo, ax: PlotTarget = None) -> Any:
    """Plot the AICc difference in data simulated from each model and in the observed data (the paper's Figure 8).

    Parameters
    ----------
    result : from `monte_carlo`.
    ax : the target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    The axes.
    """
    ax = resolve_axes(ax, figsize=(6, 3.5))
    observed = result.alternative.aicc - result.null.aicc
    penalty, (null, alternative) = observed + result.observed, map(escape_text, result.names)
    distributions = [(penalty - result.under_null, null, GREY), (penalty - result.under_alternative, alternative, BLUE)]
    for values, label, colour in distributions:
        ax.hist(values, 40, density=True, color=colour, alpha=0.6, label=f"if {label} is true")
    ax.axvline(observed, color=DARK_GREY, linestyle="--", label="your data")
    ax.set(xlabel=f"AICc of {alternative} minus that of {null}", ylabel="density")
    ax.legend(frameon=False, fontsize=SMALL_FONT_SIZE)
    add_heading(
        ax, f"Monte Carlo test: p = {result.p_value:.3g}, power {result.power:.0%}, overlap {result.overlap:.0%}"
    )
    return ax


def plot_power(result: Power, ax: PlotTarget = None) -> Any:
    """Plot the selection frequency of the true hypothesis over eta and phi; for a fit, that of each hypothesis.

    Parameters
    ----------
    result : from `power`.
    ax : the target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    The axes.
    """
    ax = resolve_axes(ax, figsize=(5.5, 4))
    if "eta" not in result.table.index.names:
        win_fractions = result.table.drop(columns="power").iloc[0]
        ax.barh(
            [escape_text(name) for name in win_fractions.index],
            win_fractions,
            color=[BLUE if name == result.truth else GREY for name in win_fractions.index],
        )
        ax.set(xlim=(0, 1), xlabel="share of data sets won")
    else:
        win_fractions = result.table[result.truth].unstack("eta")
        ax.imshow(win_fractions, origin="lower", cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), fraction in np.ndenumerate(win_fractions.to_numpy()):
            ax.text(
                column, row, f"{fraction:.0%}", ha="center", va="center", color="white" if fraction > 0.6 else DARK_GREY
            )
        ax.set_xticks(range(win_fractions.shape[1]), [f"{value:g}" for value in win_fractions.columns])
        ax.set_yticks(range(win_fractions.shape[0]), [f"{value:g}" for value in win_fractions.index])
        ax.set(xlabel="eta (selection opportunity)", ylabel="phi (discriminability)")
    add_heading(ax, f"Wins by {result.criterion} when {result.truth} is true")
    return ax


def plot_study(study: Study, figure: int = 3, ax: PlotTarget = None) -> Any:
    """Plot one of the paper's Figures 2 to 6.

    As in the paper, red in Figures 3 to 6 means high power or low error, and contours show the signal-to-noise ratio.

    Parameters
    ----------
    study : from `study`.
    figure : the figure number in the paper.
    ax : six or nine target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    if figure == 2:
        return _draw_win_fractions(study, resolve_axes(ax, nrows=2, ncols=3, figsize=(9, 6), sharex=True, sharey=True))
    if figure not in RESPONSES:
        raise InputError(f"There is no figure {figure!r}. Ask for one from 2 to 6.")
    panels = np.reshape(resolve_axes(ax, nrows=3, ncols=3, figsize=(9, 8), sharex=True, sharey=True), (3, 3))
    name, title = RESPONSES[figure]
    if study.compute_response(name).isna().all():
        add_heading(panels, title, "OU3 never won, so there are no estimates.")
        return panels
    smooth, (eta, phi) = study.fit_smooth(name), np.meshgrid(*[np.linspace(*PARAMETER_RANGE, 50)] * 2)
    colour_options = (
        {"cmap": "RdBu_r", "norm": Normalize(0, 1)}
        if name == "power"
        else {"cmap": "RdBu", "norm": TwoSlopeNorm(0, -1, 1)}
    )
    points = pd.DataFrame(
        {"eta": eta.ravel(), "phi": phi.ravel(), **study.rows[["tip_evenness", "imbalance"]].median()}
    )
    for (row, column), panel in np.ndenumerate(panels):
        values = smooth.predict(
            points.assign(size=PANEL_TIP_COUNTS[column], branch_evenness=PANEL_EVENNESS[-1 - row])
        ).reshape(eta.shape)
        mesh = panel.pcolormesh(
            eta, phi, 1 / (1 + np.exp(-values)) if name == "power" else values, rasterized=True, **colour_options
        )
        panel.clabel(
            panel.contour(eta, phi, np.sqrt(eta) * phi, [1, 2, 4, 8], colors=DARK_GREY, linewidths=0.6),
            fontsize=SMALL_FONT_SIZE,
        )
        panel.set_title(
            f"{PANEL_TIP_COUNTS[column]} tips, branch evenness {PANEL_EVENNESS[-1 - row]:g}",
            fontsize=SMALL_FONT_SIZE + 1,
        )
        panel.set(xlabel="eta" if row == 2 else "", ylabel="phi" if column == 0 else "")
    add_heading(panels, title, "Contours are of SNR.")
    bar = panel.figure.colorbar(mesh, ax=panels, shrink=0.6)
    if name != "power":
        bar.set_ticks([-1, -0.5, 0, 0.5, 1], labels=["10%", "32%", "100%", "320%", "1,000%"])
    return panels


def _draw_win_fractions(study: Study, panels: Any) -> Any:
    wins = study.wins.reset_index()
    for index, (panel, model) in enumerate(zip(np.ravel(panels), MODELS, strict=True)):
        scatter = panel.scatter(wins.eta, wins.phi, wins["size"] * 1.5, wins[model], cmap="viridis", vmin=0, vmax=1)
        panel.set_title(model, fontsize=SMALL_FONT_SIZE + 1)
        panel.set(xlabel="eta" if index > 2 else "", ylabel="" if index % 3 else "phi")
    add_heading(panels, "How often each model wins when OU3 is true", "Larger points are larger trees.")
    panel.figure.colorbar(scatter, ax=panels, shrink=0.7)
    return panels
