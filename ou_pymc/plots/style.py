"""Shared plotting utilities: axes, colours, headings and text escaping."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from ou_pymc.core.histories import Histories
from ou_pymc.errors import InputError
from ou_pymc.inference.estimate import Estimate
from ou_pymc.layout import collect_regimes

type PlotTarget = Axes | Sequence[Axes] | np.ndarray | Figure | None

# The Okabe-Ito palette, with wine red replacing yellow, which has too little contrast on white.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#882255", "#D55E00", "#000000")
BLUE, WARNING_COLOUR = PALETTE[0], "#C24E00"
SEQUENTIAL_COLORMAP = ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 256))).with_extremes(bad="#888888")
DARK_GREY, GREY, LIGHT_GREY = "#333333", "#888888", "#D0D0D0"
SMALL_FONT_SIZE = 8  # points


def resolve_axes(ax: PlotTarget, **subplots_kwargs: Any) -> Any:
    """Return the supplied axes, or create them with `subplots_kwargs` in the empty Figure `ax` or a new figure."""
    panel_count = subplots_kwargs.get("nrows", 1) * subplots_kwargs.get("ncols", 1)
    if ax is None:
        from matplotlib import pyplot  # Only a new figure needs a backend.

        ax = pyplot.figure()
    if not isinstance(ax, Figure):
        supplied_axes = np.ravel(np.array(ax, dtype=object))
        if supplied_axes.size != panel_count or not all(isinstance(panel, Axes) for panel in supplied_axes):
            raise InputError(f"This plot needs {panel_count} Matplotlib axes. Give that many as ax, or leave it out.")
        return supplied_axes[0] if panel_count == 1 else supplied_axes
    ax.set_size_inches(subplots_kwargs.pop("figsize", ax.get_size_inches()))
    ax.set_layout_engine("constrained")
    new_axes = ax.subplots(**subplots_kwargs)
    for panel in np.ravel(new_axes):
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=SMALL_FONT_SIZE)
    return new_axes


def resolve_panel_grid(ax: PlotTarget, panel_count: int) -> np.ndarray:
    """Return a flat array of `panel_count` small axes, with at most three columns."""
    if not (ax is None or isinstance(ax, Figure)):
        return np.ravel(resolve_axes(ax, ncols=panel_count))
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    panels = np.ravel(
        resolve_axes(ax, nrows=row_count, ncols=column_count, figsize=(2 + 2 * column_count, 0.8 + 1.8 * row_count))
    )
    for unused_panel in panels[panel_count:]:
        unused_panel.remove()
    return panels[:panel_count]


def escape_text(text: object) -> str:
    """Escape `text` for Matplotlib: `$` does not start mathtext, and a leading `_` does not hide a legend entry."""
    escaped = "".join(
        character if character.isprintable() or character == "\n" else " " for character in str(text)
    ).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped


def format_label(name: object, max_length: int = 40) -> str:
    """Return `name` escaped and on one line, with its middle elided if it exceeds `max_length` characters."""
    line = " ".join(str(name).split())
    return escape_text(line if len(line) <= max_length else f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}")


def list_fit_warnings(fit: Estimate) -> list[str]:
    """Return the warnings that every plot of `fit` must display."""
    warnings = [] if fit.converged else ["This fit did NOT converge."]
    return [*warnings, "Prior only: the data were not used."] if fit.prior_only else warnings


def add_heading(panels: Any, title: str, *lines: str, warnings: Iterable[str] = ()) -> None:
    """Set the figure's suptitle if `panels` are its only axes, and otherwise the title of the first panel."""
    panels, warnings = np.ravel(panels), list(warnings)
    figure = panels[0].figure
    fills_figure = len(figure.axes) == panels.size and not figure.get_suptitle()
    width = max(int((figure if fills_figure else panels[0]).bbox.width / figure.dpi * 13), 20)
    text = "\n".join(textwrap.fill(line, width) for line in (title, *warnings, *lines) if line)
    style = {"fontsize": 9.5, "color": WARNING_COLOUR if warnings else DARK_GREY}
    if fills_figure:
        figure.suptitle(escape_text(text), x=0.01, ha="left", **style)
    else:
        panels[0].set_title(escape_text(text), loc="left", **style)


def set_row_labels(ax: Axes, labels: Sequence[str]) -> None:
    """Label the y coordinates 0, 1, 2, ... from top to bottom."""
    ax.set_yticks(range(len(labels)), labels, fontsize=SMALL_FONT_SIZE)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def set_log_ticks(axis: Axis) -> None:
    """Set a few decimal-formatted ticks on a logarithmic axis. The axis limits must already be set."""
    decades = np.ptp(np.log10(axis.get_view_interval()))
    log_locator = LogLocator(subs=(1,) if decades > 2.2 else (1, 2, 5), numticks=5)
    axis.set_major_locator(log_locator if decades > 0.8 else MaxNLocator(3))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def assign_colours(names: Sequence[str]) -> dict[str, str]:
    """Map each name to a colour from `PALETTE`, or from viridis if there are more names than palette entries."""
    if len(names) <= len(PALETTE):
        return dict(zip(names, PALETTE, strict=False))
    return dict(zip(names, map(to_hex, SEQUENTIAL_COLORMAP(np.linspace(0, 1, len(names)))), strict=True))


def assign_regime_colours(histories: Histories) -> dict[str, str]:
    """Map regimes to colours using the unmerged painting, so that colours are consistent across hypotheses."""
    unmerged = histories.unmerged or {name: name for name in collect_regimes(histories.paintings)}
    if len(unmerged) > len(PALETTE):  # Adjacent viridis colours are too similar to reuse for a few merged regimes.
        return assign_colours(sorted(set(unmerged.values())))
    palette = assign_colours(list(unmerged))
    ordered_names = sorted(unmerged, key=lambda name: (unmerged[name] != name, name), reverse=True)
    return dict(sorted({unmerged[name]: palette[name] for name in ordered_names}.items()))
