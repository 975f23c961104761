"""The kernels' table of tip values, errors and predictors, and checks for degenerate data."""

from collections.abc import Iterable

import numpy as np

from ou_pymc.kernels.methods import COUNT, ERROR, PREDICTORS, SQUARES, VALUE
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_tip_observations
from ou_pymc.layout import reorder_to_tree_tips
from ou_pymc.phylo import Dataset
from ou_pymc.separation import NEAR_ZERO_LENGTH, require_distinct_tips

TIP_ROLES = ("beta", "noise", "within")


def build_tip_table(data: Dataset, predictors: np.ndarray, rounding_step: float) -> np.ndarray:
    """The table for the observed species. A nonzero `rounding_step` sets a lower bound on the error variance."""
    tips, observed = np.zeros((PREDICTORS + len(predictors), predictors.shape[1])), data.observed
    tips[VALUE], tips[ERROR], tips[PREDICTORS:] = data.values[observed], data.se[observed] ** 2, predictors
    if rounding_step:
        tips[ERROR] = np.maximum(
            tips[ERROR], (rounding_step / np.exp(tips[VALUE]) if data.log else rounding_step) ** 2 / 12
        )
    if data.counts is not None and data.within_ss is not None:
        tips[COUNT], tips[SQUARES] = data.counts[observed], data.within_ss[observed]
    return tips


def compute_tip_loadings(
    likelihood_data: LikelihoodData, vector_size: int, indices: Iterable[int]
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The derivatives of the tips' means and error variances with respect to `p` at each of `indices`.

    Both are linear in `p`, so the kernel is evaluated at unit vectors.
    """
    zeroed_tips = likelihood_data.tips.copy()
    zeroed_tips[[VALUE, ERROR]] = 0
    observations = {
        index: compute_tip_observations(likelihood_data._replace(tips=zeroed_tips), np.eye(1, vector_size, index)[0])
        for index in indices
    }
    return {index: (-residual, error) for index, (residual, error) in observations.items()}


def require_separated_tips(data: Dataset, fixed_root: bool, values: np.ndarray | None = None) -> None:
    """Reject error-free species at distance zero on any tree, or at a distance negligible for their `values`."""
    if all(tree.shortest_tip > NEAR_ZERO_LENGTH * tree.height for tree in data.trees):
        return
    is_exact, remedy = data.observed & (data.se == 0), "Use noise=True, give standard errors, or drop the latter."
    for tree in data.trees:
        tree_values = None if values is None else reorder_to_tree_tips(tree, data.tree.tips, values)
        require_distinct_tips(
            tree, reorder_to_tree_tips(tree, data.tree.tips, is_exact), fixed_root, remedy, tree_values
        )


def has_exact_fit(tips: np.ndarray, groups: np.ndarray) -> bool:
    """Whether group means and slopes fit the values exactly, although residual degrees of freedom remain."""
    y, predictors = tips[VALUE] - tips[VALUE].mean(), tips[PREDICTORS:] - tips[PREDICTORS:].mean(1, keepdims=True)
    indicators = groups == np.unique(groups)[:, None]
    columns = np.vstack([indicators, predictors / (predictors.std(1, keepdims=True) + 1e-300)]).T
    solution, _, rank, _ = np.linalg.lstsq(columns, y)
    return bool(rank < y.size and np.abs(y - columns @ solution).max() <= 1e-7 * np.ptp(y))
