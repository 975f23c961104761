"""Plot of the trait against a predictor, with the fitted regression lines."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ou_pymc.core.capabilities import RegressionLines
from ou_pymc.display import format_list
from ou_pymc.errors import Unsupported
from ou_pymc.inference.estimate import Estimate
from ou_pymc.inference.fit import Fit
from ou_pymc.phylo.names import find_name_index
from ou_pymc.plots.style import (
    BLUE,
    SMALL_FONT_SIZE,
    PlotTarget,
    add_heading,
    assign_colours,
    assign_regime_colours,
    format_label,
    list_fit_warnings,
    resolve_axes,
)

DRAW_COUNT, GRID_SIZE = 400, 25
MAX_ERROR_BARS, MAX_LEGEND_ENTRIES = 300, 16


def plot_regression(fit: Estimate, predictor: str | None = None, ax: PlotTarget = None) -> Axes:
    """Plot the species' values and the expected regression line of each regime, category or shifted clade.

    Parameters
    ----------
    fit : a fit of a hypothesis with predictors. A Bayesian fit is shown with medians and 95% credible bands.
    predictor : the predictor on the x axis, by default the first numeric one. Trait values are adjusted to the means
        of the other numeric predictors.
    ax : the target axes, or an empty Figure.

    Returns
    -------
    The axes. If the optimum tracks a predictor or the slopes vary, dashed lines show the optimal regressions.
    """
    lines, data = (
        fit.model.summary.compute_lines(fit.thinned(DRAW_COUNT if isinstance(fit, Fit) else 1), fit.shift_search),
        fit.data,
    )
    if lines is None or not lines.predictors.factors:
        raise Unsupported(f"{fit.label} has no numeric predictor to draw. Name one with predictors= or tracks=.")
    predictors = lines.predictors
    predictor_index = 0 if predictor is None else find_name_index(predictor, predictors.factors, "numeric predictor")
    x, other_predictors = (
        predictors.values[predictor_index],
        [name for i, name in enumerate(predictors.factors) if i != predictor_index],
    )
    reference_values = np.tile(predictors.imputed_values[:, data.observed].mean(1, keepdims=True), x.size)
    reference_values[predictor_index], plotted_mask = x, data.observed & ~np.isnan(x)
    show_optimal_lines = lines.optimal is not None and bool(
        predictors.tracked or fit.model.summary.properties.has_varying_slopes
    )

    ax = resolve_axes(ax, figsize=(7.5, 5.2))
    assert isinstance(ax, Axes)
    series = _build_series(fit, lines, plotted_mask)
    for label, group, tip_mask, colour in series:
        slopes, grid = (
            np.median(lines.expected[:, group, 1:], axis=0),
            np.linspace(x[tip_mask].min(), x[tip_mask].max(), GRID_SIZE),
        )
        y = (
            data.values[tip_mask]
            - slopes @ (predictors.table(predictors.imputed_values) - predictors.table(reference_values))[:, tip_mask]
        )
        if plotted_mask.sum() <= MAX_ERROR_BARS:
            ax.errorbar(
                x[tip_mask],
                y,
                data.se[tip_mask],
                predictors.se[predictor_index, tip_mask],
                "none",
                ecolor=colour,
                elinewidth=0.6,
                alpha=0.5,
            )
        ax.scatter(
            x[tip_mask],
            y,
            np.clip(3000 / plotted_mask.sum(), 2, 20),
            colour,
            alpha=0.75,
            linewidths=0,
            label=format_label(label),
        )
        basis_columns = [
            predictors.table(np.where(np.c_[: len(reference_values)] == predictor_index, end, reference_values))[
                :, tip_mask.argmax()
            ]
            for end in (0, 1)
        ]
        design = np.vstack(
            [np.ones(GRID_SIZE), basis_columns[0][:, None] + np.outer(basis_columns[1] - basis_columns[0], grid)]
        )
        lower, median, upper = np.nanquantile(lines.expected[:, group] @ design, [0.025, 0.5, 0.975], axis=0)
        ax.fill_between(grid, lower, upper, color=colour, alpha=0.12, linewidth=0)
        ax.plot(grid, median, color=colour)
        # It may be far from the data, so it must not affect the axis limits.
        if show_optimal_lines and lines.optimal is not None:
            optimal_values = np.median(lines.optimal[:, group] @ design[:, [0, -1]], axis=0)
            ax.add_artist(Line2D(grid[[0, -1]], optimal_values, color=colour, linestyle="--", linewidth=1))
    if 1 < len(series) <= MAX_LEGEND_ENTRIES:
        ax.legend(fontsize=SMALL_FONT_SIZE, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlabel=format_label(predictors.factors[predictor_index], 60), ylabel=format_label(data.label, 50))
    caption = ["Solid lines are the species' expected values" + (", with 95% bands." if isinstance(fit, Fit) else ".")]
    caption += ["Dashed lines are the optima."] if show_optimal_lines else []
    caption += [f"Adjusted to the mean of {format_list(other_predictors)}."] if other_predictors else []
    caption += (
        [f"Not drawn, for lack of this predictor: {missing_count}."]
        if (missing_count := data.n - plotted_mask.sum())
        else []
    )
    add_heading(ax, f"Regression under {fit.label}", " ".join(caption), warnings=list_fit_warnings(fit))
    return ax


def _build_series(
    fit: Estimate, lines: RegressionLines, plotted_mask: np.ndarray
) -> list[tuple[str, int, np.ndarray, str]]:
    """Return (label, group index in `lines`, tip mask, colour) for each regression line."""
    categories = np.array(lines.predictors.groups or [""] * plotted_mask.size)
    pairs = sorted(
        {
            (group, category)
            for group, category in zip(lines.groups[plotted_mask], categories[plotted_mask], strict=True)
        }
    )
    labels = [", ".join(filter(None, [group if len(lines.names) > 1 else "", category])) for group, category in pairs]
    palette = (
        assign_colours(labels) if any(categories) or fit.shift_search else assign_regime_colours(fit.model.histories)
    )
    return [
        (
            label,
            lines.names.index(group),
            plotted_mask & (lines.groups == group) & (categories == category),
            palette.get(label, BLUE),
        )
        for label, (group, category) in zip(labels, pairs, strict=True)
    ]
