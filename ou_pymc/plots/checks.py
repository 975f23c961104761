"""Plots of model comparisons and model checks."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator

from ou_pymc.checks.adequacy import Adequacy
from ou_pymc.checks.advice import STATISTIC_INFO
from ou_pymc.checks.comparison import Comparison
from ou_pymc.checks.scores import BAYESIAN_CRITERIA, ML_CRITERIA
from ou_pymc.checks.sensitivity import AS_FITTED, MAX_MEDIAN_SHIFT, SENSITIVITY_THRESHOLD, Sensitivity
from ou_pymc.display import format_list, format_number
from ou_pymc.plots.style import (
    BLUE,
    DARK_GREY,
    GREY,
    LIGHT_GREY,
    PALETTE,
    SMALL_FONT_SIZE,
    WARNING_COLOUR,
    PlotTarget,
    add_heading,
    assign_colours,
    escape_text,
    format_label,
    list_fit_warnings,
    resolve_axes,
    set_row_labels,
)

SYMLOG_THRESHOLD = 10  # `linthresh` of the symlog axis for score differences
CRITERION_LABELS = {"loo": "leave-one-out", "waic": "WAIC", "clades": "leave-clades-out", "aicc": "AICc", "bic": "BIC"}


def plot_comparison(comparison: Comparison, ax: PlotTarget = None) -> np.ndarray:
    """Plot each model's score difference from the best, on two axes: evidence and predictive score, or AICc and BIC.

    Parameters
    ----------
    comparison : from `compare`.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    table, criterion = comparison.table, comparison.criterion
    ranked = table["rank"].notna().to_numpy()
    panels = resolve_axes(ax, ncols=2, figsize=(8, 1.7 + 0.4 * len(table)))
    criteria = (
        list(ML_CRITERIA) if criterion in ML_CRITERIA else [criterion, "loo" if criterion == "evidence" else "evidence"]
    )
    rows, unconverged_mask = np.arange(len(table)), [not comparison.fits[name].converged for name in table.index]
    for panel, key in zip(panels, criteria, strict=True):
        column, sign = (BAYESIAN_CRITERIA | ML_CRITERIA)[key]
        scores = table[column].where(ranked)
        differences = scores - sign * (sign * scores).max()
        label = (
            "log Bayes factor against the best"
            if key == "evidence"
            else f"{CRITERION_LABELS[key]}: difference from the best"
        )
        panel.axvline(0, color=LIGHT_GREY, zorder=0)
        if (errors := table.get("diff_se" if key == criterion else f"{key}_diff_se")) is not None:
            panel.hlines(rows, differences - errors, differences + errors, DARK_GREY)
            label += " ± s.e."
        panel.scatter(differences, rows, 40, np.where(unconverged_mask, "white", BLUE), edgecolors=BLUE, zorder=3)
        for row in rows[np.isfinite(differences)]:
            panel.annotate(
                f"{differences.iloc[row]:.1f}",
                (differences.iloc[row], row),
                (0, 5),
                textcoords="offset points",
                ha="center",
                size=SMALL_FONT_SIZE,
            )
        # On a linear axis, one outlier would compress the other differences.
        if (max_difference := differences.abs().max()) > 10 * SYMLOG_THRESHOLD:
            panel.set_xscale("symlog", linthresh=SYMLOG_THRESHOLD)
            ticks = np.array(
                [
                    0,
                    SYMLOG_THRESHOLD / 2,
                    *SYMLOG_THRESHOLD * 10.0 ** np.arange(np.log10(max_difference / SYMLOG_THRESHOLD)),
                ]
            )
            panel.set_xticks(-sign * ticks + 0, [f"{-sign * tick + 0:g}" for tick in ticks])
            panel.minorticks_off()
        panel.margins(x=0.1)
        panel.set_xlabel(label, size=9)
        set_row_labels(panel, [""] * len(table))
    set_row_labels(panels[0], [_append_note(format_label(name), note) for name, note in table.note.items()])
    unconverged_names = list(table.index[unconverged_mask])
    add_heading(
        panels,
        "The data single out no hypothesis"
        if comparison.supported is None
        else f"The data support {comparison.supported}",
        warnings=[f"{format_list(unconverged_names)} did NOT converge."] if unconverged_names else [],
    )
    return panels


def _append_note(label: str, note: str) -> str:
    return f"{label}\n({escape_text(textwrap.shorten(note, 45, placeholder='…'))})" if note else label


def plot_adequacy(result: Adequacy, ax: PlotTarget = None) -> np.ndarray:
    """Plot each test statistic against its simulated distribution, and the LOO-PIT calibration, on two axes.

    Parameters
    ----------
    result : from `adequacy`.
    ax : two target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    table = result.table
    left, right = panels = resolve_axes(ax, ncols=2, figsize=(8, 1.7 + 0.26 * len(table)), width_ratios=(1.6, 1))
    simulated, observed = result.replicated[table.index], result.observed[table.index]
    centre, scale = simulated.median(), ((simulated.quantile(0.975) - simulated.quantile(0.025)) / 4).replace(0, 1)
    simulated_quantiles, observed_quantiles = (
        ((frame - centre) / scale).quantile([0.025, 0.5, 0.975]).to_numpy() for frame in (simulated, observed)
    )
    rows, passed = np.arange(len(table)), table.ok.to_numpy()
    left.hlines(rows, simulated_quantiles[0], simulated_quantiles[2], LIGHT_GREY, linewidth=9)
    for mask, colour, marker in ((passed, BLUE, "o"), (~passed, WARNING_COLOUR, "X")):
        left.hlines(rows[mask], observed_quantiles[0, mask], observed_quantiles[2, mask], colour)
        left.plot(observed_quantiles[1, mask], rows[mask], marker, color=colour)
    if np.abs(observed_quantiles).max() > 10:
        left.set_xscale("symlog", linthresh=3)
        decades = 10.0 ** np.arange(1, np.log10(np.abs(observed_quantiles).max()))
        left.xaxis.set_major_locator(FixedLocator([*-decades[::-1], -2, 0, 2, *decades]))
        left.xaxis.set_major_formatter("{x:g}")
    set_row_labels(
        left,
        [
            f"{row.about if name in STATISTIC_INFO else format_label(name)}, p = {row.p_adjusted:.2g}"
            for name, row in table.iterrows()
        ],
    )
    left.set_xlabel("standardised distance from the simulations", size=9)

    pit = np.sort(result.loo_pit.to_numpy())
    right.plot([0, 1], [0, 1], color=LIGHT_GREY)
    right.step(np.r_[0, pit, 1], np.r_[0, np.arange(1, pit.size + 1) / pit.size, 1], where="post", color=BLUE)
    right.set_xlabel("LOO-PIT", size=9)
    right.set_ylabel("share of species below", size=9)
    outcome = "no fault found" if result.ok else f"fails in {result.describe_statistics(~table.ok)} (crosses)"
    add_heading(
        panels,
        f"Adequacy of {result.fit.label}: {outcome}",
        f"The data (points) against 95% of simulations (grey); p allows for {len(table)} tests.",
        warnings=list_fit_warnings(result.fit),
    )
    return panels


def plot_sensitivity(result: Sensitivity, ax: PlotTarget = None) -> np.ndarray:
    """Plot power-scaling sensitivity and posterior contraction on two axes, and any prior grid's estimates on a third.

    Parameters
    ----------
    result : from `sensitivity`.
    ax : two or three target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    table, has_multiple_fits = result.table, len(result.fits) > 1
    if table.index.nlevels == 1:
        table = pd.concat({next(iter(result.fits)): table})
    panel_count, rows = 2 + bool(result.refits), np.arange(len(table))
    figure_size = 4 + 2 * panel_count, min(2 + 0.33 * len(table), 40)
    panels = resolve_axes(ax, ncols=panel_count, figsize=figure_size, width_ratios=(1.5, 1, 1.8)[:panel_count])
    for offset, column, colour in ((-0.18, "prior", PALETTE[1]), (0.18, "likelihood", BLUE)):
        panels[0].barh(rows + offset, table[column], 0.36, color=colour, label=column)
    panels[0].axvline(SENSITIVITY_THRESHOLD, color=DARK_GREY, linestyle="--", linewidth=0.8)
    panels[0].set_xlabel("sensitivity to power-scaling", size=9)
    _add_top_legend(panels[0])
    panels[1].barh(rows, table.learned, 0.5, color=GREY)
    panels[1].set_xlim(0, 1)
    panels[1].set_xlabel("share of prior\nvariance removed", size=9)
    if result.refits:
        _draw_grid_estimates(panels[2], result.estimates, table.index)
    for panel in panels[1:]:
        set_row_labels(panel, [""] * len(table))
    labels = [
        _append_note(
            f"{format_label(model, 20)}: {format_label(quantity)}" if has_multiple_fits else format_label(quantity),
            "" if diagnosis == "data" else diagnosis,
        )
        for (model, quantity), diagnosis in zip(table.index, table.diagnosis, strict=True)
    ]
    set_row_labels(panels[0], labels)
    unconverged_names = [name for name, fit in result.fits.items() if not fit.converged]
    unconverged_names += [
        f"{name} ({prior})" for (prior, name), fit in result.refits.items() if prior != AS_FITTED and not fit.converged
    ]
    add_heading(
        panels,
        f"Prior sensitivity of {format_list(list(result.fits))}" + (": no fault found" if result.ok else ""),
        "The prior matters where its bar passes the dashed line.",
        warnings=[f"{format_list(unconverged_names)} did NOT converge."] if unconverged_names else [],
    )
    return panels


def _draw_grid_estimates(ax: Axes, estimates: pd.DataFrame, quantities: pd.Index) -> None:
    """Draw the change in each median under each prior, annotated with the range of the medians in original units."""
    priors = [prior for prior in estimates.index.unique("prior") if prior != AS_FITTED]
    rows = np.arange(len(quantities))
    ax.axvspan(-MAX_MEDIAN_SHIFT, MAX_MEDIAN_SHIFT, color=LIGHT_GREY, alpha=0.4, linewidth=0)
    for prior_index, (prior, colour) in enumerate(assign_colours(priors).items()):
        median_changes = estimates.moved.xs(prior).reindex(quantities)
        offset = 0.6 * ((prior_index + 0.5) / len(priors) - 0.5)
        ax.plot(
            median_changes,
            rows + offset,
            "osD^v"[prior_index % 5],
            color=colour,
            markersize=4,
            label=format_label(prior, 24),
        )
    ranges = estimates["median"].groupby(["model", "quantity"]).agg(["min", "max"]).reindex(quantities)
    for row, (low, high) in enumerate(ranges.to_numpy()):
        ax.text(
            1.02,
            row,
            f"{format_number(low)} to {format_number(high)}",
            transform=ax.get_yaxis_transform(),
            va="center",
            size=SMALL_FONT_SIZE,
        )
    ax.set_xlabel("move of the median, in posterior s.d.", size=9)
    ax.locator_params(axis="x", nbins=5)
    _add_top_legend(ax)


def _add_top_legend(ax: Axes) -> None:
    ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=SMALL_FONT_SIZE, frameon=False, borderaxespad=0
    )
