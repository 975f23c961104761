"""Plots that draw the tree."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize, to_rgba_array
from matplotlib.patches import Wedge
from matplotlib.transforms import ScaledTranslation

from ou_pymc.core.draws import count_draws
from ou_pymc.core.histories import Histories
from ou_pymc.errors import Unsupported
from ou_pymc.inference.estimate import Estimate, bind_hypotheses, join_notes
from ou_pymc.inference.fit import Fit
from ou_pymc.layout import paint_single_regime
from ou_pymc.phylo import Dataset
from ou_pymc.plots.drawing import (
    TIME_AXIS_LABEL,
    add_colour_bar,
    add_legend,
    compute_node_rows,
    compute_segment_colours,
    compute_segment_depths,
    draw_shift_markers,
    draw_tree_and_traits,
)
from ou_pymc.plots.style import (
    GREY,
    SEQUENTIAL_COLORMAP,
    PlotTarget,
    add_heading,
    assign_regime_colours,
    format_label,
    list_fit_warnings,
    resolve_axes,
)
from ou_pymc.plots.trait_view import TraitName, TraitView, reconstruct_ancestors

MAX_ANCESTOR_INTERVALS = 150
MAX_PIE_CHARTS, PIE_PROBABILITY_THRESHOLD = 80, 0.95


def plot_data(data: Dataset, regimes: Any = None, ax: PlotTarget = None) -> np.ndarray:
    """Plot the painted tree beside the trait, on two axes.

    Parameters
    ----------
    data : from `load`.
    regimes : a column, a `Painting` or a hypothesis. If None, the tree is grey.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    is_hypothesis = hasattr(regimes, "bind")
    histories = (
        bind_hypotheses(data, regimes, guided=False)[""].histories
        if is_hypothesis
        else Histories.from_regimes(data, regimes, {})
    )
    return draw_data(data, histories, ax)


def draw_data(data: Dataset, histories: Histories, ax: PlotTarget = None) -> np.ndarray:
    painting, colours = histories.first, assign_regime_colours(histories)
    panels = draw_tree_and_traits(ax, data, painting, compute_segment_colours(painting, colours))
    add_legend(panels[0], colours)
    missing_note = f", and {len(data.missing):,} without a value" if data.missing else ""
    add_heading(panels, f"{data.label} in {data.n:,} species{missing_note}", _describe_history(histories))
    return panels


def plot_shifts(fit: Estimate, ax: PlotTarget = None, *, trait: TraitName = None) -> np.ndarray:
    """Plot the tree coloured by the expected tip value under each branch's optimum, beside the trait, on two axes.

    For Shifts, markers show the shift probabilities. The tree is grey if the data do not determine the optima.

    Parameters
    ----------
    fit : a fit of OU, NP or `Shifts`.
    ax : two target axes, or an empty Figure. By default a new figure is created.
    trait : the name of the trait to plot, for a multivariate fit. By default the first trait.

    Returns
    -------
    An array of the axes.
    """
    view = TraitView(fit, trait)
    histories, tree, shifts = fit.model.histories, fit.data.tree, view.shifts
    if not fit.model.summary.optimum_name:
        raise Unsupported(f"{fit.label} has no optimum for each regime to colour the tree by. Use plot_phenogram.")
    painting, warnings, rows = (
        histories.first,
        list_fit_warnings(fit),
        view.get_row_names(fit.model.summary.optimum_name),
    )
    if shifts:
        omit_optima, caption = shifts.from_prior or fit.prior_only, shifts.verdict
    else:
        omit_optima = fit.prior_only or bool(set(rows) & set(fit.undetermined))
        caption = "The data do not determine the optima." if omit_optima else _describe_history(histories)
    if omit_optima:
        panels = draw_tree_and_traits(ax, fit.data, painting, compute_segment_colours(painting, {}))
        add_heading(panels, f"{fit.label}: no optima are drawn", warnings=[*warnings, caption])
        return panels

    if shifts:
        optimum = shifts.realized.optimum
    else:
        plotted_rows = view.get_row_names("expected_tip") if "expected_tip" in fit.quantities else rows
        by_regime = dict(zip(histories.regimes, (np.median(fit.rows[row]) for row in plotted_rows), strict=True))
        optimum = np.array([by_regime.get(name, np.nan) for name in painting.regimes])[painting.segment_regime]
        if plotted_rows != rows:  # `expected_tip` is evaluated at the predictor means.
            optimum -= np.nanmean(view.data.values - view.remove_predictor_effects()[0])
    # The colour scale also spans the data, so that small differences between optima are not exaggerated.
    scale_values = np.append(optimum, view.remove_predictor_effects()[0])
    scale = ScalarMappable(Normalize(np.nanmin(scale_values), np.nanmax(scale_values)), SEQUENTIAL_COLORMAP)
    panels = draw_tree_and_traits(ax, fit.data, painting, scale.to_rgba(optimum))
    if shifts and shifts.groups:
        draw_shift_markers(panels[0], tree, np.concatenate(shifts.groups), shifts.probability)
        caption += " Circles grow with the probability of a shift on the branch."
    if notes := fit.notes(*rows):
        warnings.append(f"Optima: {join_notes(notes)}.")
    add_heading(panels, f"Expected tip value of each branch under {fit.label}", caption, warnings=warnings)
    add_colour_bar(panels[0], scale, format_label(view.format_name("expected tip value")))
    return panels


def plot_history(fit: Fit, ax: PlotTarget = None) -> np.ndarray:
    """Plot the tree coloured by each node's most probable regime beside the trait, with pie charts at uncertain nodes.

    Parameters
    ----------
    fit : from `fit`, of a hypothesis with regimes.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    probabilities, tree, colours = fit.history().to_numpy(), fit.data.tree, assign_regime_colours(fit.model.histories)
    rgba, max_probability = (
        to_rgba_array([colours.get(name, GREY) for name in fit.model.histories.regimes]),
        probabilities.max(1),
    )
    panels = draw_tree_and_traits(ax, fit.data, paint_single_regime(tree), rgba[probabilities.argmax(1)])
    uncertain_nodes = np.flatnonzero(max_probability < PIE_PROBABILITY_THRESHOLD)
    for node in uncertain_nodes[np.argsort(-tree.clade_size[uncertain_nodes], kind="stable")][:MAX_PIE_CHARTS]:
        position = (tree.height - tree.depth[node], compute_node_rows(tree)[node])
        angles = 360 * np.append(0, probabilities[node].cumsum())
        for colour, start, stop in zip(rgba, angles, angles[1:], strict=False):
            if stop - start > 4:
                wedge = Wedge((0, 0), 3.5 / 72, start, stop, color=colour, linewidth=0, zorder=3, clip_on=False)
                wedge.set_transform(
                    panels[0].figure.dpi_scale_trans + ScaledTranslation(*position, panels[0].transData)
                )
                panels[0].add_artist(wedge)
    add_legend(panels[0], colours)
    truncation_note = f", for the {MAX_PIE_CHARTS} largest clades" if uncertain_nodes.size > MAX_PIE_CHARTS else ""
    caption = f"Pies show the probabilities where no regime reaches {PIE_PROBABILITY_THRESHOLD}{truncation_note}."
    add_heading(panels, f"History of the regimes under {fit.label}", caption, warnings=list_fit_warnings(fit))
    return panels


def plot_rates(fit: Fit, ax: PlotTarget = None) -> np.ndarray:
    """Plot the tree coloured by rate beside the trait, with circles for rate shifts and diamonds for jumps.

    Parameters
    ----------
    fit : a fit of `Shifts` or `VariableRates`.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    rates, jumps, tree = fit.rate_map, fit.jump_map, fit.data.tree
    if not (rates or jumps):
        raise Unsupported(f"{fit.label} has no rates that vary by branch. Fit ou.VariableRates() or ou.Shifts().")
    rate = rates.optimum if rates else np.full(tree.num_nodes, np.median(fit.rows.get("sigma2", 1.0)))
    # The colour scale spans at least a factor of 10, so that small rate differences are not exaggerated.
    scale = ScalarMappable(LogNorm(min(rate.min(), rate[0] / 3.2), max(rate.max(), rate[0] * 3.2)), SEQUENTIAL_COLORMAP)
    panels, sentences = draw_tree_and_traits(ax, fit.data, paint_single_regime(tree), scale.to_rgba(rate)), []
    for events, marker, description in (
        (rates, "o", "Circles are shifts in the rate"),
        (jumps, "D", "Diamonds are jumps"),
    ):
        if events and events.groups:
            draw_shift_markers(panels[0], tree, np.concatenate(events.groups), events.probability, marker)
            sentences.append(f"{description}, and grow with their probability.")
    caption = " ".join(sentences) or f"No shift in the rate is supported.{' Nor is a jump.' if jumps else ''}"
    add_heading(panels, f"Rate on each branch under {fit.label}", caption, warnings=list_fit_warnings(fit))
    add_colour_bar(panels[0], scale, "rate" if len(fit.data.traits) == 1 else "rate over the root's")
    return panels


def plot_phenogram(fit: Estimate, ax: PlotTarget = None, *, trait: TraitName = None) -> Axes:
    """Plot the reconstructed trait values against time along the tree, with 95% intervals for the ancestral states.

    Parameters
    ----------
    fit : from `fit` or `fit_ml`.
    ax : the target axes, or an empty Figure. By default a new figure is created.
    trait : the name of the trait to plot, for a multivariate fit. By default the first trait.

    Returns
    -------
    The axes.
    """
    fit.require_posterior("a phenogram")
    view = TraitView(fit, trait)
    histories, data, tree = fit.model.histories, view.data, fit.data.tree
    table, (values, label) = view.select_trait(reconstruct_ancestors(fit)), view.remove_predictor_effects()
    node_values = np.empty(tree.num_nodes)
    node_values[table.index], node_values[tree.tip_nodes] = table["mean"], values
    has_observed_tip = np.diff(np.append(0, np.cumsum(data.observed))[tree.tip_range])[:, 0] > 0

    painting, colours = histories.first, assign_regime_colours(histories)
    node, depths, rgba = (
        painting.segment_node,
        compute_segment_depths(painting),
        compute_segment_colours(painting, colours),
    )
    parents = np.maximum(tree.parent[node], 0)
    length = tree.length[node, None]
    branch_fractions = np.divide(
        depths - tree.depth[parents, None], length, np.tile([0.0, 1.0], (node.size, 1)), where=length > 0
    )
    segment_values = node_values[parents, None] + branch_fractions * (node_values[node] - node_values[parents])[:, None]
    lines = np.stack([tree.height - depths, segment_values], -1)[has_observed_tip[node]]

    ax = resolve_axes(ax, figsize=(8, 5))
    assert isinstance(ax, Axes)
    width = float(np.clip(12 / np.sqrt(data.n), 0.3, 1.5))
    largest_clades = table[has_observed_tip[table.index]].nlargest(MAX_ANCESTOR_INTERVALS, "species")
    ax.vlines(
        largest_clades.age, largest_clades.lower, largest_clades.upper, color=GREY, alpha=0.25, linewidth=3, zorder=1
    )
    ax.add_collection(LineCollection(list(lines), colors=rgba[has_observed_tip[node]], linewidths=width))
    tips = tree.tip_nodes[data.observed]
    ax.scatter(
        tree.height - tree.depth[tips],
        node_values[tips],
        (2.5 * width) ** 2,
        rgba[painting.offsets[tips + 1] - 1],
        lw=0,
    )
    ax.set(xlim=(1.02 * tree.height, -0.02 * tree.height), xlabel=TIME_AXIS_LABEL, ylabel=format_label(label, 60))
    add_legend(ax, colours)
    interval_description = (
        f"95% intervals of the {MAX_ANCESTOR_INTERVALS} largest clades' ancestors"
        if len(largest_clades) == MAX_ANCESTOR_INTERVALS
        else "95% intervals"
    )
    conditioning_note = ", with the parameters held at their estimates" if count_draws(fit.draws) == 1 else ""
    root_warnings = (
        ["The root is not identifiable, and so neither are the ancestors."]
        if view.format_name("x0") in fit.undetermined
        else []
    )
    add_heading(
        ax,
        f"Ancestors under {fit.label}",
        f"Grey bars are {interval_description}{conditioning_note}. {_describe_history(histories)}",
        warnings=list_fit_warnings(fit) + root_warnings,
    )
    return ax


def _describe_history(histories: Histories) -> str:
    if histories.sampled:
        return "The regimes drawn are a reconstruction from the tips; see plot_history."
    member_count, member_kind = len(histories.members), "paintings" if histories.paintings else "trees"
    return f"The first of {member_count:,} {member_kind} is drawn." if member_count > 1 else ""
