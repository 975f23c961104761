"""Drawing primitives: a tree beside its traits, shift markers, colour bars and legends."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from ou_pymc.phylo import Dataset, Painting, Tree
from ou_pymc.plots.style import (
    DARK_GREY,
    GREY,
    LIGHT_GREY,
    SMALL_FONT_SIZE,
    WARNING_COLOUR,
    PlotTarget,
    format_label,
    resolve_axes,
    set_log_ticks,
)

MAX_LABELLED_TIPS = 130
MAX_LABELLED_SHIFTS = 25
TIME_AXIS_LABEL = "time before the latest tip"


def compute_segment_colours(painting: Painting, colours: Mapping[str, str]) -> np.ndarray:
    """Return the RGBA colour of each segment, shape (segment_count, 4)."""
    return to_rgba_array([colours.get(name, GREY) for name in painting.regimes])[painting.segment_regime]


def compute_segment_depths(painting: Painting) -> np.ndarray:
    """Return the time from the root to the start and end of each segment, shape (segment_count, 2)."""
    cumulative_length, node = np.cumsum(painting.segment_length), painting.segment_node
    end = painting.tree.depth[node] - (cumulative_length[painting.offsets[node + 1] - 1] - cumulative_length)
    return np.column_stack([end - painting.segment_length, end])


def compute_node_rows(tree: Tree) -> np.ndarray:
    """Return each node's y coordinate: the midpoint of its range of tip indices."""
    return (tree.tip_range.sum(1) - 1) / 2


def draw_tree_and_traits(ax: PlotTarget, data: Dataset, painting: Painting, rgba: np.ndarray) -> np.ndarray:
    tree, tip_count = data.tree, data.tree.num_tips
    figure_size = 8, float(np.clip(1.5 + 0.095 * tip_count, 4.5, 14)) if tip_count <= MAX_LABELLED_TIPS else 9
    panels = resolve_axes(ax, ncols=2, figsize=figure_size, width_ratios=(2.4, 1))
    left, right = panels
    spacing = left.bbox.height / left.figure.dpi * 72 / tip_count  # points per tip
    width, node_y, parents = float(np.clip(0.3 * spacing, 0.3, 1.8)), compute_node_rows(tree), tree.parent[1:]

    branch_lines = np.stack(
        [tree.height - compute_segment_depths(painting), node_y[painting.segment_node, None].repeat(2, 1)], -1
    )
    connector_lines = np.stack(
        [(tree.height - tree.depth[parents, None]).repeat(2, 1), np.c_[node_y[parents], node_y[1:]]], -1
    )
    node_colours = rgba[painting.offsets[1:] - 1]
    lines, colours = np.concatenate([connector_lines, branch_lines]), np.concatenate([node_colours[parents], rgba])
    clade_sizes = np.diff(tree.tip_range)[np.r_[1 : tree.num_nodes, painting.segment_node], 0]
    widths = np.clip(0.05 * spacing * clade_sizes, width, max(width, 1.2))  # Line width increases with clade size.
    left.add_collection(LineCollection(list(lines), colors=colours, linewidths=widths, capstyle="projecting"))
    left.set(xlim=(1.02 * tree.height, -0.01 * tree.height), xlabel=TIME_AXIS_LABEL)

    if len(data.traits) > 1:
        _draw_trait_heatmap(right, data)
    else:
        observed_indices = np.flatnonzero(data.observed)
        values, errors, colours = (
            data.values[observed_indices],
            data.se[observed_indices],
            node_colours[tree.tip_nodes[observed_indices]],
        )
        if errors.any():
            right.hlines(observed_indices, values - errors, values + errors, colours, linewidth=width / 2)
        right.scatter(
            values, observed_indices, np.clip(2 * np.sqrt(spacing), 1.5, 5.5) ** 2, colours, linewidths=0, zorder=3
        )
        right.set_xlabel(format_label(data.label, 30) + (" ± s.e." if errors.any() else ""))
    if tip_count <= MAX_LABELLED_TIPS and spacing >= 4.5:
        transform = right.get_yaxis_transform()
        right.hlines(range(tip_count), 0, 1, "#EEEEEE", linewidth=0.5, transform=transform, zorder=0)
        for tip, name in enumerate(tree.tips):
            colour = DARK_GREY if data.observed[tip] else GREY
            right.text(
                1.03,
                tip,
                format_label(name, 32),
                transform=transform,
                va="center",
                size=min(spacing, SMALL_FONT_SIZE),
                color=colour,
            )
    for panel in panels:
        margin = max(0.7, 0.005 * tip_count)
        panel.set(ylim=(tip_count - 1 + margin, -margin), yticks=[])
        panel.spines["left"].set_visible(False)
    return panels


def _draw_trait_heatmap(ax: Axes, data: Dataset) -> None:
    z_scores = (data.values - np.nanmean(data.values, 0)) / np.nanstd(data.values, 0)
    ax.imshow(
        z_scores,
        colormaps["RdBu_r"].with_extremes(bad=LIGHT_GREY),
        aspect="auto",
        vmin=-2.5,
        vmax=2.5,
        interpolation="nearest",
        zorder=1,
    )
    ax.set_xticks(range(len(data.traits)), [format_label(trait, 14) for trait in data.traits], rotation=90)
    ax.set_xlabel("blue is low, red high", size=SMALL_FONT_SIZE)


def draw_shift_markers(ax: Axes, tree: Tree, nodes: np.ndarray, probability: np.ndarray, marker: str = "o") -> None:
    markers = pd.DataFrame(
        {"age": tree.height - tree.depth + tree.length / 2, "row": compute_node_rows(tree), "p": probability}
    )
    markers = markers.iloc[nodes]
    max_marker_area = 160 if nodes.size <= MAX_LABELLED_SHIFTS else 50
    ax.scatter(
        markers.age,
        markers.row,
        max_marker_area * markers.p,
        "none",
        marker=marker,
        edgecolors=WARNING_COLOUR,
        linewidths=1.2,
        zorder=3,
        clip_on=False,
    )
    label_positions: list[np.ndarray] = []
    for age, row, p in markers[markers.p >= 0.2].nlargest(MAX_LABELLED_SHIFTS, "p").to_numpy():
        position = np.array([age / tree.height / 0.09, row / tree.num_tips / 0.018])  # in label widths and heights
        if all(np.abs(position - other).max() > 1 for other in label_positions):
            label_positions.append(position)
            box = {"boxstyle": "square,pad=0.05", "color": "white", "alpha": 0.8}
            ax.annotate(
                f"{p:.2f}", (age, row), (-6, 4), textcoords="offset points", ha="right", size=SMALL_FONT_SIZE, bbox=box
            )


def add_colour_bar(ax: Axes, scale: ScalarMappable, label: str) -> None:
    bar = ax.figure.colorbar(scale, ax.inset_axes((-0.05, 0.3, 0.025, 0.4)), ticklocation="left")
    bar.set_label(label, fontsize=SMALL_FONT_SIZE)
    if isinstance(scale.norm, LogNorm):
        set_log_ticks(bar.ax.yaxis)
    bar.ax.tick_params(which="both", labelsize=SMALL_FONT_SIZE)


def add_legend(ax: Axes, colours: Mapping[str, str]) -> None:
    if colours:
        ax.legend(
            [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()],
            [format_label(name, 22) for name in colours],
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -0.55, ax.figure.dpi_scale_trans),  # below the labels
            borderaxespad=0,
            borderpad=0,
            ncols=min(len(colours), 5 if max(map(len, colours)) < 12 else 3),
            fontsize=SMALL_FONT_SIZE,
            frameon=False,
        )
