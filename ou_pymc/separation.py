"""Detection of tips at distance zero, which make the covariance singular without tip error."""

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.phylo import Tree

NEAR_ZERO_LENGTH = 1e-5  # fraction of tree height below which a branch may be a placeholder for length zero


def require_distinct_tips(
    tree: Tree, exact: np.ndarray, fixed_root: bool, remedy: str, values: np.ndarray | None = None
) -> None:
    """Raise InputError if two tips without measurement error (mask `exact`) are at distance zero.

    Given the tips' `values`, also reject pairs whose near-zero branches are placeholders for zero. A large tree has
    real branches that short, so placeholders are identified by a trait difference that is zero, or whose square over
    the distance is at least 50 times the typical rate.
    """
    length_threshold = 0.0 if values is None else NEAR_ZERO_LENGTH * tree.height
    first_tip_by_node = {0: -1} if fixed_root else {}
    for tip in np.flatnonzero(exact & (tree.length[tree.tip_nodes] <= length_threshold)).tolist():
        node = tree.tip_nodes[tip]
        while node > 0 and tree.length[node] <= length_threshold:
            node = tree.parent[node]
        if (other_tip := first_tip_by_node.setdefault(node, tip)) == tip:
            continue
        distance = (
            tree.depth[tree.tip_nodes[tip]]
            if other_tip < 0
            else _compute_adjacent_distances(tree, np.array([other_tip, tip]))[0]
        )
        if distance and values is not None and other_tip >= 0:
            rate = (values[tip] - values[other_tip]) ** 2 / distance
            if 0 < rate < 50 * _estimate_typical_rate(tree, values, length_threshold):
                continue
        distance_note = f" (or as good as zero: {distance / tree.height:.0e} of its height)" if distance else ""
        raise InputError(
            f"{'the root' if other_tip < 0 else tree.tips[other_tip]} and {tree.tips[tip]} are at distance zero on the "
            f"tree{distance_note}, so the model allows them no difference and its covariance is singular. {remedy}"
        )


def _compute_adjacent_distances(tree: Tree, tips: np.ndarray) -> np.ndarray:
    """Return the path length between each two consecutive `tips`, which must be in ascending order."""
    # In preorder, the parent of the node after a tip is the MRCA of that tip and the next.
    split_depths = tree.depth[tree.parent[tree.tip_nodes[: tips[-1]] + 1]]
    mrca_depth, depth = np.minimum.reduceat(split_depths, tips[:-1]), tree.depth[tree.tip_nodes[tips]]
    # Lower bound: branches shorter than the rounding error of a depth are lost from it.
    terminal_lengths = tree.length[tree.tip_nodes[tips]]
    return np.maximum(depth[:-1] + depth[1:] - 2 * mrca_depth, terminal_lengths[:-1] + terminal_lengths[1:])


def _estimate_typical_rate(tree: Tree, values: np.ndarray, length_threshold: float) -> float:
    """Return the upper quartile of squared difference over distance, for the closest adjacent tips.

    Pairs within `4 * length_threshold` of each other are excluded.
    """
    tips = np.flatnonzero(np.isfinite(values))
    distances = _compute_adjacent_distances(tree, tips)
    pairs = np.flatnonzero(distances > 4 * length_threshold)
    pairs = pairs[np.argsort(distances[pairs])[: max(pairs.size // 4, 10)]]
    return float(np.quantile(np.diff(values[tips])[pairs] ** 2 / distances[pairs], 0.75)) if pairs.size else 0.0
