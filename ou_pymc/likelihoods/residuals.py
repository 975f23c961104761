"""Standardized contrasts and residuals of a univariate process, for adequacy checks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ou_pymc.core.types import StandardizedResiduals
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.methods import VALUE
from ou_pymc.kernels.scalar.contrasts import STATISTICS, compute_draw_statistics
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.layout import History, get_tree

COLUMNS = pd.Index(STATISTICS)
MAX_DRAW_COUNT = 40  # for identifying outlying species and clades


def compute_statistics(
    likelihood_data: LikelihoodData, draws: ProcessDraws, traits: np.ndarray | None = None, signed: bool = False
) -> tuple[pd.DataFrame, np.ndarray]:
    values, _, sums = compute_draw_statistics(
        likelihood_data,
        draws,
        likelihood_data.tips[VALUE : VALUE + 1] if traits is None else traits,
        signed,
        np.random.default_rng(0),
    )
    return pd.DataFrame(values, columns=COLUMNS, copy=False), sums


def compute_residuals(
    likelihood_data: LikelihoodData, draws: ProcessDraws, histories: Sequence[History], sources: Sequence[np.ndarray]
) -> StandardizedResiduals:
    """Return the mean residuals over the draws on the most frequently sampled tree."""
    tree_ids = np.array([id(get_tree(histories[member])) for member in draws.members.tolist()])
    rows = np.flatnonzero(tree_ids == pd.Series(tree_ids).value_counts(sort=False).idxmax())
    rows = rows[:: max(rows.size // MAX_DRAW_COUNT, 1)]
    tree, species_count = get_tree(histories[draws.members[rows[0]]]), likelihood_data.tips.shape[1]
    species_scores, node_scores = np.zeros(species_count), np.zeros((2, tree.num_nodes))
    for member in np.unique(draws.members[rows]):
        member_rows, source = rows[draws.members[rows] == member], sources[member]
        member_draws = ProcessDraws(*(array[member_rows] for array in draws))
        sums = (
            compute_draw_statistics(
                likelihood_data, member_draws, likelihood_data.tips[VALUE : VALUE + 1], False, np.random.default_rng(0)
            )[1]
            / rows.size
        )
        species_scores += sums[0, likelihood_data.forest.links[member, LEAF, :species_count]]
        node_scores[:, source[source > 0]] += sums[:, np.flatnonzero(source > 0)]
    return StandardizedResiduals(species_scores, tree, *node_scores)
