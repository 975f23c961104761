"""The mixed predictive check (Marshall and Spiegelhalter 2003) of models with latent shifts, jumps and rates.

These events absorb any misfit to the data that they were fitted to. Replicates therefore draw new ones from the fitted
prior, and the statistics ignore them. Misfit also inflates the fitted scales, so the statistics are scale-free.
"""

import numpy as np
import pandas as pd

from ou_pymc.core.types import MarginalStatistics
from ou_pymc.kernels.marginal import compute_centered_ranks, compute_scale_free_statistics
from ou_pymc.kernels.methods import ERROR, VALUE
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.likelihoods.base import Chains
from ou_pymc.likelihoods.univariate import HELD_OUT_VARIANCE_RATIO


def compute_rank_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Spearman's correlation of each pair of rows; NaN where a row is constant."""
    x, y = (compute_centered_ranks(rows, rows.argsort(axis=1)) for rows in (first, second))
    with np.errstate(invalid="ignore"):
        return np.vecdot(x, y) / np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))


def compute_marginal_statistics(chains: Chains, traits: np.ndarray | None) -> MarginalStatistics:
    """Evaluate the data, or a row of `traits`, under each draw's parameters without its events."""
    likelihood_data, draws = chains.likelihood_data, ProcessDraws.from_parameters(chains.draws.p, chains.draws.members)
    traits = likelihood_data.tips[VALUE : VALUE + 1] if traits is None else traits
    masked_data, rng = None, np.random.default_rng(0)
    if not isinstance(likelihood_data, LikelihoodData):  # Only the vector chain has latent predictors.
        masked_data = likelihood_data._replace(tips=likelihood_data.tips.copy())
        masked_data.tips[ERROR] = HELD_OUT_VARIANCE_RATIO * likelihood_data.tips[VALUE].var()
    tip_jumps, z_scores, squares, levels = compute_scale_free_statistics(
        likelihood_data, masked_data, draws, traits, rng
    )
    table = pd.DataFrame({"tip jump": tip_jumps, "mean-variance": compute_rank_correlations(squares, levels)})
    return MarginalStatistics(table, {"": z_scores})
