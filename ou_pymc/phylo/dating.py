"""Detection of a dated tree, from whether its extant tips have equal depths."""

import numpy as np

# Tolerances on tip depth, as fractions of the tree height, for floating-point error, rounding in a file, and imprecise
# dating. A larger tolerance requires more matching tips to exclude a coincidence.
EXACT_TOLERANCE, ROUNDING_TOLERANCE, APPROXIMATE_TOLERANCE = 1e-5, 1e-3, 0.02


def is_dated(parent: np.ndarray, depth: np.ndarray, tip_nodes: np.ndarray, tip_range: np.ndarray) -> bool:
    """Whether separate lineages end at the maximum depth. The arguments are the arrays of a `Tree`.

    Tips that diverge just before that depth count as one lineage, since identical sequences have equal depths in any
    tree.
    """
    height, tip_depths = depth.max(), depth[tip_nodes]
    is_recent = depth > height * (1 - APPROXIMATE_TOLERANCE)
    lineage_tip_ranges = tip_range[is_recent & ~is_recent[parent]]

    def count_lineages(tolerance: float) -> int:
        extant_tips = np.flatnonzero(tip_depths > height * (1 - tolerance))
        return int(np.count_nonzero(np.diff(np.searchsorted(extant_tips, lineage_tip_ranges))))

    is_nearly_ultrametric = is_recent[tip_nodes].mean() > 0.75 and count_lineages(APPROXIMATE_TOLERANCE) >= 2
    return bool(
        count_lineages(EXACT_TOLERANCE) >= 2 or count_lineages(ROUNDING_TOLERANCE) >= 3 or is_nearly_ultrametric
    )
