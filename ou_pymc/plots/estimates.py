"""Plots of one fit's parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy
from matplotlib import colormaps
from matplotlib.axes import Axes

from ou_pymc.core.draws import Scale
from ou_pymc.core.findings import Note
from ou_pymc.display import format_number
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.inference.estimate import Estimate, join_notes
from ou_pymc.inference.fit import Fit
from ou_pymc.inference.ml import MLFit
from ou_pymc.phylo.names import find_name_indices
from ou_pymc.plots.style import (
    BLUE,
    DARK_GREY,
    GREY,
    LIGHT_GREY,
    SMALL_FONT_SIZE,
    WARNING_COLOUR,
    PlotTarget,
    add_heading,
    assign_colours,
    assign_regime_colours,
    format_label,
    list_fit_warnings,
    resolve_axes,
    resolve_panel_grid,
    set_log_ticks,
    set_row_labels,
)
from ou_pymc.plots.trait_view import TraitName, TraitView

MAX_PANELS = 15
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]


def plot_optima(fit: Estimate, ax: PlotTarget = None, *, trait: TraitName = None) -> Axes:
    """Plot each optimum and its 95% interval above the trait values of its regime's species.

    A model without optima shows the root state. For Shifts the regimes are those of `fit.painting()`.

    Parameters
    ----------
    fit : from `fit` or `fit_ml`.
    ax : the target axes, or an empty Figure. By default a new figure is created.
    trait : the name of the trait to plot, for a multivariate fit. By default the first trait.

    Returns
    -------
    The axes.
    """
    if fit.model.summary.properties.has_varying_slopes or "evolutionary_slope" in fit.quantities:
        raise Unsupported(f"The optima of {fit.label} are lines. Use plot_regression.")
    view = TraitView(fit, trait)
    (table, groups, palette), (values, label) = _tabulate_optima(view), view.remove_predictor_effects()
    low, high = np.nanmin(values), np.nanmax(values)
    # Clip the intervals to 1.5 data ranges beyond the data, so that the data stay legible.
    clipped_intervals = np.clip(
        table[INTERVAL_COLUMNS].to_numpy(float), low - 1.5 * (high - low), high + 1.5 * (high - low)
    )
    ax = resolve_axes(ax, figsize=(8, min(1.6 + 0.65 * len(table), 40)))
    assert isinstance(ax, Axes)
    rng, labels = np.random.default_rng(0), []
    for y, (name, row) in enumerate(table.iterrows()):
        tip_values, colour = values[(groups == name) & view.data.observed], palette.get(str(name), BLUE)
        marker_area = np.clip(1500 / max(tip_values.size, 1), 2, 16)
        ax.scatter(
            tip_values, y + rng.uniform(0.05, 0.35, tip_values.size), marker_area, colour, alpha=0.6, linewidths=0
        )
        estimate, lower, upper = clipped_intervals[y]
        line_colour, line_y = GREY if row.note else DARK_GREY, y - 0.15
        ax.plot([lower, upper], [line_y, line_y], color=line_colour, linestyle="--" if row.note else "-")
        for end, unclipped_end in ((lower, row.lower), (upper, row.upper)):
            if abs(end - unclipped_end) > 0:
                ax.plot(end, line_y, "<" if unclipped_end < end else ">", color=line_colour, markersize=5)
        if estimate == row.estimate:
            ax.plot(estimate, line_y, "D", color=line_colour, markerfacecolor="white" if row.note else colour)
        interval_text = (
            "{} ({}, {})".format(*map(format_number, row[INTERVAL_COLUMNS])) if np.isfinite(row.estimate) else ""
        )
        labels.append(
            "\n".join(
                filter(None, [f"{format_label(name)} (n = {tip_values.size:,})", interval_text, *row.note.split("; ")])
            )
        )
    set_row_labels(ax, labels)
    ax.set_xlabel(format_label(label, 60))
    title = (
        "Optima"
        if fit.model.summary.properties.has_mean_reversion
        else "Means"
        if fit.model.summary.optimum_name
        else "Root state (there is no optimum)"
    )
    interval_description = "Estimates and 95% profile" if isinstance(fit, MLFit) else "Medians and 95%"
    if fit.shift_search and fit.shift_search.from_prior:
        title = "Root optimum (the shifts come from the prior)"
    add_heading(
        ax,
        f"{title} under {fit.label}",
        f"{interval_description} intervals, above the species' values.",
        warnings=list_fit_warnings(fit),
    )
    return ax


def _tabulate_optima(view: TraitView) -> tuple[pd.DataFrame, np.ndarray, dict[str, str]]:
    """Return a table with one row per plotted interval, the row label of each tip, and the colour of each row."""
    fit, shifts = view.fit, view.shifts
    histories, tip_count, optimum_name = fit.model.histories, fit.data.tree.num_tips, fit.model.summary.optimum_name
    if not optimum_name and (fit.model.summary.properties.has_mean_reversion or view.format_name("x0") not in fit.rows):
        raise Unsupported(f"{fit.label} has no optimum for each regime, and no x0, to draw. Use plot_phenogram.")
    rows = view.get_row_names(optimum_name) if optimum_name else [view.format_name("x0")]
    table = fit.ranges().loc[rows].assign(note=[join_notes(fit.notes(row)) for row in rows])
    table.loc[[Note.UNIDENTIFIABLE in fit.notes(row) for row in rows], INTERVAL_COLUMNS] = np.nan
    if not optimum_name:
        return table.set_axis(["all"]), np.full(tip_count, "all"), {}
    table = table.set_axis(list(histories.regimes))
    if shifts and (nodes := shifts.supported(0.5)):
        shifted = shifts.table(shifts.probability[nodes].min(), 0.95).loc[nodes]
        shifted = shifted[["optimum", "optimum_lower", "optimum_upper"]].set_axis(INTERVAL_COLUMNS, axis=1)
        shifted.index = pd.Index([f"shift {rank}" for rank in range(1, len(nodes) + 1)])
        note = join_notes(finding.note or "" for finding in fit.findings if optimum_name in finding.about)
        painting = shifts.painting(0.5)
        return (
            pd.concat([table, shifted.assign(note=note)]),
            painting.tip_regimes.to_numpy(),
            assign_colours(painting.regimes),
        )
    return table, histories.first.tip_regimes.to_numpy(), assign_regime_colours(histories)


def plot_prior_posterior(fit: Fit, names: str | Sequence[str] | None = None, ax: PlotTarget = None) -> np.ndarray:
    """Plot prior and posterior densities, one panel per quantity.

    Parameters
    ----------
    fit : from `fit`.
    names : rows of the summary, or parameter names such as "theta". By default up to 15 of the main quantities.
    ax : one target axes per quantity, or an empty Figure. By default a new figure is created.

    Returns
    -------
    An array of the axes.
    """
    _require_bayesian_fit(fit)
    if names is None:
        skipped = {"expected_tip", "alpha"} if "half_life" in fit.quantities else set()
        rows = [
            row
            for row, quantity in fit.quantity_by_row.items()
            if not quantity.minor and quantity.name not in skipped and np.ptp(fit.rows[row])
        ]
        if len(rows) > MAX_PANELS:
            rows.sort(key=lambda row: bool(fit.quantity_by_row[row].dim))
        selected_rows = rows[:MAX_PANELS]
    else:
        valid_names = list(dict.fromkeys([*fit.quantities, *fit.rows]))
        requested_names = [valid_names[index] for index in find_name_indices(names, valid_names, "quantity")]
        selected_rows = rows = [
            row for name in requested_names for row in fit.rows if name in (row, fit.quantity_by_row[row].name)
        ]
    if not selected_rows:
        raise InputError("There is no free quantity to draw. Name one from fit.summary().")
    panels = resolve_panel_grid(ax, len(selected_rows))
    for panel, row in zip(panels, selected_rows, strict=True):
        _draw_densities(
            panel, fit.quantity_by_row[row].scale, fit.prior.rows[row], None if fit.prior_only else fit.rows[row]
        )
        notes = ";\n".join(fit.notes(row))
        panel.set_xlabel(
            format_label(row, 30) + (f"\n({notes})" if notes else ""),
            size=9,
            color=WARNING_COLOUR if notes else DARK_GREY,
        )
    truncation_note = (
        f"{len(selected_rows)} of {len(rows)} quantities; choose others with names=."
        if len(rows) > len(selected_rows)
        else ""
    )
    title = "Prior (grey)" if fit.prior_only else "Prior (grey) and posterior (blue)"
    add_heading(panels, f"{title} under {fit.label}", truncation_note, warnings=list_fit_warnings(fit))
    return panels


def _draw_densities(ax: Axes, scale: Scale, prior: np.ndarray, posterior: np.ndarray | None) -> None:
    """Draw both densities on one scale. The prior extends at most 3 posterior ranges beyond the posterior."""
    samples = [prior] if posterior is None else [prior, posterior]
    log_scale = scale is Scale.LOG and all(draws.min() > 0 for draws in samples)
    samples = [np.log(draws) if log_scale else draws for draws in samples]
    low, high = np.quantile(samples[-1], [0.002, 0.998] if len(samples) > 1 else [0.02, 0.98])
    if low == high:
        low, high = low - 0.5, high + 0.5
    elif scale is not Scale.COUNT:  # Truncate long tails, which would put most draws in one bin.
        lower, upper = np.quantile(samples[-1], [0.1, 0.9])
        low, high = max(low, 2 * lower - upper), min(high, 2 * upper - lower)
    prior_low, prior_high = np.clip(
        np.quantile(samples[0], [0.02, 0.98]), low - 3 * (high - low), high + 3 * (high - low)
    )
    ranges = (min(prior_low, low), max(prior_high, high)), (low, high)
    for draws, (start, stop), colour in zip(samples, ranges, (GREY, BLUE), strict=False):
        edges = np.arange(int(start), stop + 2) - 0.5 if scale is Scale.COUNT else np.linspace(start, stop, 31)
        density = np.histogram(draws, edges)[0] / draws.size / np.diff(edges)
        ax.stairs(density, np.exp(edges) if log_scale else edges, fill=True, color=colour, alpha=0.6, linewidth=0)
    _format_density_axes(ax, log_scale)


def _format_density_axes(ax: Axes, log_scale: bool) -> None:
    if log_scale:
        ax.set_xscale("log")
        set_log_ticks(ax.xaxis)
    else:
        ax.locator_params(axis="x", nbins=4)
    ax.set_yticks([])
    ax.spines["left"].set_visible(False)


def plot_prior_predictive(fit: Fit, ax: PlotTarget = None, *, trait: TraitName = None) -> np.ndarray:
    """Plot prior predictive data sets against the observed data, on three axes: ECDF, mean and standard deviation.

    Parameters
    ----------
    fit : from `fit`, with or without `prior_only`.
    ax : three target axes, or an empty Figure. By default a new figure is created.
    trait : the name of the trait to plot, for a multivariate fit. By default the first trait.

    Returns
    -------
    An array of the axes.
    """
    _require_bayesian_fit(fit)
    data, simulated = (view := TraitView(fit, trait)).data, fit.prior.predictive(500).to_numpy()
    simulated = simulated[:, view.trait_index :: len(fit.data.traits)][:, data.observed[fit.data.observed]]
    observed = data.values[data.observed]
    panels = resolve_panel_grid(ax, 3)
    levels = np.linspace(0, 1, min(observed.size, 200))
    curves = np.quantile(simulated[:: len(simulated) // 50], levels, axis=1)
    panels[0].plot(curves, levels, color=GREY, alpha=0.4, linewidth=0.6)
    panels[0].plot(np.quantile(observed, levels), levels, color=BLUE, linewidth=2)
    axis_values = np.append(observed, [np.quantile(curves[0], 0.2), np.quantile(curves[-1], 0.8)])
    panels[0].set(
        xlim=(axis_values.min(), axis_values.max()),
        xlabel=format_label(data.label, 30),
        ylabel="share of species below",
    )
    datasets = np.vstack([observed, simulated])
    # Extreme draws from a log-scale prior may overflow; they are outside the histogram range.
    with np.errstate(over="ignore"):
        statistics = ("mean", datasets.mean(1), False), ("standard deviation", datasets.std(1), True)
    for panel, (name, (observed_statistic, *values), log_scale) in zip(panels[1:], statistics, strict=True):
        low, high = np.quantile(values, [0.01, 0.99])
        edges = np.geomspace(low, high, 26) if log_scale else np.linspace(low, high, 26)
        panel.stairs(np.histogram(values, edges)[0], edges, fill=True, color=LIGHT_GREY)
        panel.axvline(observed_statistic, color=BLUE, linewidth=2)
        panel.set_xlabel(name)
        _format_density_axes(panel, log_scale)
    title = f"Data simulated from the prior of {fit.label} (grey), and the observed data (blue)"
    add_heading(panels, title)
    return panels


def _require_bayesian_fit(fit: Estimate) -> None:
    if not isinstance(fit, Fit):
        raise InputError("This plot is about priors, so it needs one Bayesian fit. Make it with ou.fit.")


def plot_surface(fit: MLFit, ax: PlotTarget = None) -> Axes:
    """Plot the log-likelihood over eta and phi, with the maximum and its approximate 95% confidence region.

    Parameters
    ----------
    fit : from `fit_ml`, of OU with several optima.
    ax : the target axes, or an empty Figure. By default a new figure is created.

    Returns
    -------
    The axes.
    """
    if not isinstance(fit, MLFit):
        raise InputError("A likelihood surface needs one maximum-likelihood fit. Make it with ou.fit_ml.")
    surface = fit.surface()
    # The likelihood ridge narrows as the species count increases, so refine the grid.
    if (grid_size := min(int(2.5 * np.sqrt(fit.data.n)), 150)) > len(surface):
        surface = fit.surface(
            *(np.geomspace(axis[0], axis[-1], grid_size) for axis in (surface.columns, surface.index))
        )
    eta, phi, loglik_decrease = (
        surface.columns.to_numpy(),
        surface.index.to_numpy(),
        np.clip(-surface.to_numpy(), 0, 1e6),
    )
    ax = resolve_axes(ax, figsize=(6.5, 5))
    assert isinstance(ax, Axes)
    level_colours = colormaps["viridis_r"](np.linspace(0, 1, 8))
    contours = ax.contourf(eta, phi, loglik_decrease, [0, 1, 2, 4, 8, 16, 32, 64], colors=level_colours, extend="max")
    ax.contour(
        eta, phi, loglik_decrease, [scipy.stats.chi2.ppf(0.95, 2) / 2], colors=DARK_GREY, linestyles="--", linewidths=1
    )
    ax.set(xscale="log", yscale="log", xlim=eta[[0, -1]], ylim=phi[[0, -1]])
    ax.set(xlabel="eta (strength of selection)", ylabel="phi (separation of the optima)")
    for axis in (ax.xaxis, ax.yaxis):
        set_log_ticks(axis)
    mle = fit.rows["eta"][0], fit.rows["phi"][0]
    ax.plot(*mle, "+", color=DARK_GREY, markersize=10)
    warnings = [f"{row}: {note}." for row in ("alpha", "phi") if (note := join_notes(fit.notes(row)))]
    add_heading(
        ax,
        f"Likelihood surface of {fit.label}",
        f"The maximum (+) is at eta {format_number(mle[0])}, phi {format_number(mle[1])}. Dashes enclose about "
        "95% confidence.",
        warnings=warnings,
    )
    bar = ax.figure.colorbar(contours, ax.inset_axes((1.03, 0, 0.035, 1)), label="log-likelihood below the maximum")
    bar.ax.tick_params(labelsize=SMALL_FONT_SIZE)
    return ax
