"""Plots of multivariate fits and of convergent optima."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from ou_pymc.core.findings import Note
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.inference.estimate import Estimate
from ou_pymc.inference.fit import Fit
from ou_pymc.phylo import Painting
from ou_pymc.plots.drawing import add_legend, compute_segment_colours, draw_shift_markers, draw_tree_and_traits
from ou_pymc.plots.style import (
    DARK_GREY,
    GREY,
    SMALL_FONT_SIZE,
    PlotTarget,
    add_heading,
    assign_colours,
    assign_regime_colours,
    format_label,
    list_fit_warnings,
    resolve_axes,
)
from ou_pymc.plots.trait_view import TraitView, reconstruct_ancestors

MAX_ANNOTATED_TRAITS = 10  # With more traits, correlation cells have no numeric labels.
MAX_COLOURED_GROUPS = 8


def plot_morphospace(fit: Estimate, traits: Sequence[str] | None = None, ax: PlotTarget = None) -> Axes:
    """Plot the phylomorphospace of two traits, by default the first two, with each optimum as a star.

    For Shifts the regimes are those of `fit.painting()`. An optimum far outside the data is an open star at the edge.

    Parameters
    ----------
    fit : a multivariate fit.
    traits : the names of the two traits.
    ax : the target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    The axes.
    """
    fit.require_posterior("a morphospace")
    traits = traits or fit.data.traits[:2]
    if len(fit.data.traits) < 2 or isinstance(traits, str) or len(traits) != 2:
        raise InputError("A morphospace has two traits. Load several, and name two; for one, use plot_phenogram.")
    tree, views = fit.data.tree, [TraitView(fit, trait) for trait in traits]
    coordinates, labels = np.full((tree.num_nodes, 2), np.nan), []
    try:
        ancestor_table = reconstruct_ancestors(fit)
    except Unsupported:  # A non-phylogenetic model has no ancestral states, so only tips are drawn.
        ancestor_table = None
    for view, column in zip(views, coordinates.T, strict=True):
        column[tree.tip_nodes], label = view.remove_predictor_effects()
        labels.append(format_label(label, 50))
        if ancestor_table is not None:
            column[view.select_trait(ancestor_table).index] = view.select_trait(ancestor_table)["mean"]
    painting, palette, optima = _summarize_regimes(fit, views)
    rgba, tips = compute_segment_colours(painting, palette)[painting.offsets[1:] - 1], tree.tip_nodes

    ax = resolve_axes(ax, figsize=(7, 6))
    assert isinstance(ax, Axes)
    width = float(np.clip(8 / np.sqrt(fit.data.n), 0.2, 1.2))
    lines = np.stack([coordinates[tree.parent[1:]], coordinates[1:]], 1)
    ax.add_collection(LineCollection(list(lines), colors=rgba[1:], linewidths=width, alpha=0.5))
    ax.scatter(coordinates[tips, 0], coordinates[tips, 1], (5 * width) ** 2, rgba[tips], linewidths=0, zorder=3)
    low, high = np.nanmin(coordinates, 0), np.nanmax(coordinates, 0)
    for name, optimum in optima.items():
        clipped_optimum, colour = (
            np.clip(optimum, low - (high - low) / 4, high + (high - low) / 4),
            palette.get(name, GREY),
        )
        face_colour = colour if (clipped_optimum == optimum).all() else "white"
        ax.plot(
            *clipped_optimum,
            "*",
            markersize=17,
            markerfacecolor=face_colour,
            markeredgecolor=DARK_GREY if face_colour != "white" else colour,
            zorder=4,
        )
    ax.set(xlabel=labels[0], ylabel=labels[1])
    add_legend(ax, palette)
    caption = "Stars are the optima; an open one lies further out." if optima else ""
    add_heading(ax, f"The tree through trait space under {fit.label}", caption, warnings=list_fit_warnings(fit))
    return ax


def _summarize_regimes(fit: Estimate, views: list[TraitView]) -> tuple[Painting, dict[str, str], dict[str, np.ndarray]]:
    """Return the painting, the colour of each regime, and the optimum of each regime."""
    histories, optimum_name = fit.model.histories, fit.model.summary.optimum_name
    if isinstance(fit, Fit) and fit.sharing:
        groups = _select_coloured_groups(fit)
        values = groups[[view.format_name("optimum") for view in views]].to_numpy()
        return fit.painting(), assign_colours(list(groups.index)), dict(zip(groups.index, values, strict=True))
    if shifts := fit.shift_search:
        nodes, painting = [0, *shifts.supported(0.5)], shifts.painting(0.5)
        values = np.column_stack([view.shifts.optimum[nodes] for view in views])
        names = np.array(painting.regimes)[painting.node_regime[nodes]]
        return painting, assign_colours(painting.regimes), dict(zip(names, values, strict=True))
    regime_optima = {}
    for name, *rows in (
        zip(histories.regimes, *(view.get_row_names(optimum_name) for view in views), strict=True)
        if optimum_name
        else ()
    ):
        if Note.UNIDENTIFIABLE not in fit.notes(*rows):
            regime_optima[name] = np.array([np.median(fit.rows[row]) for row in rows])
    return histories.first, assign_regime_colours(histories), regime_optima


def _select_coloured_groups(fit: Fit) -> pd.DataFrame:
    """Return the `MAX_COLOURED_GROUPS` largest groups that have more than one species."""
    groups = fit.convergent.groups()
    return groups[groups.species > 1].iloc[:MAX_COLOURED_GROUPS]


def plot_shared_optima(fit: Fit, ax: PlotTarget = None) -> np.ndarray:
    """Plot the tree coloured by shared optimum beside the traits, with the shift probabilities.

    Parameters
    ----------
    fit : a fit of `Shifts(convergent=True)`.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    groups, painting, shifts = _select_coloured_groups(fit), fit.painting(), fit.shift_map
    palette = assign_colours(list(groups.index))
    panels = draw_tree_and_traits(ax, fit.data, painting, compute_segment_colours(painting, palette))
    if shifts.groups:
        modal_nodes = np.array([group[0] for group in shifts.groups])
        draw_shift_markers(
            panels[0], fit.data.tree, modal_nodes[shifts.probability[modal_nodes] >= 0.5], shifts.probability
        )
    add_legend(
        panels[0],
        {
            f"{name} ({origin_count}\N{MULTIPLICATION SIGN})": palette[str(name)]
            for name, origin_count in groups.origins.items()
        },
    )
    caption = "In brackets, how often each was reached. Grey lineages have another. Circles are likely shifts."
    add_heading(
        panels, f"Shared optima under {fit.label}", fit.convergent.verdict, caption, warnings=list_fit_warnings(fit)
    )
    return panels


def plot_correlations(fit: Estimate, ax: PlotTarget = None) -> Axes:
    """Plot evolutionary correlations below the diagonal and, for an OU process, stationary correlations above it.

    A value is in parentheses if its 95% interval includes zero. If rates vary by regime, the root regime is shown.

    Parameters
    ----------
    fit : a multivariate fit.
    ax : the target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    The axes.
    """
    traits, ranges, histories = fit.data.traits, fit.ranges(), fit.model.histories
    fit.correlations()  # Raises an explanatory error if the fit has no correlations.
    matrix, figure_size = np.full((len(traits), len(traits)), np.nan), min(3 + 0.55 * len(traits), 10)
    ax = resolve_axes(ax, figsize=(figure_size + 0.8, figure_size))
    assert isinstance(ax, Axes)
    for name, order in (("correlation", -1), ("stationary_correlation", 1)):
        if name not in fit.quantities:
            continue
        pairs = list(combinations(range(len(traits)), 2))
        rows = list(fit.quantities[name].rows)
        if "regime" in fit.quantities[name].axes:
            rows = rows[histories.root_regime * len(pairs) :]
        for pair, (estimate, lower, upper) in zip(pairs, ranges.loc[rows[: len(pairs)]].to_numpy(), strict=True):
            matrix[pair[::order]] = estimate
            if len(traits) <= MAX_ANNOTATED_TRAITS:
                text = f"({estimate:.2f})" if lower < 0 < upper else f"{estimate:.2f}"
                text_colour = "white" if abs(estimate) > 0.6 else DARK_GREY
                ax.text(
                    pair[order > 0],
                    pair[order < 0],
                    text,
                    ha="center",
                    va="center",
                    size=SMALL_FONT_SIZE,
                    color=text_colour,
                )
    ax.figure.colorbar(
        ax.imshow(matrix, "RdBu_r", vmin=-1, vmax=1), ax.inset_axes((1.04, 0.25, 0.04, 0.5))
    ).ax.tick_params(labelsize=SMALL_FONT_SIZE)
    names = [format_label(trait, 20) for trait in traits]
    ax.set_xticks(range(len(traits)), names, rotation=45, ha="right")
    ax.set_yticks(range(len(traits)), names)
    upper_caption = " Above: of the traits about their optimum." if "stationary_correlation" in fit.quantities else ""
    text = f"Below the diagonal: of the changes.{upper_caption} In brackets if the 95% interval includes zero."
    add_heading(ax, f"Correlations under {fit.label}", text, warnings=list_fit_warnings(fit))
    return ax
