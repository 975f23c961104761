"""Regression coefficients by regime: of the optimum, and of the expected tip values."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.kernels.scalar.process import X0, get_parameter_indices
from ou_pymc.kernels.scalar.simulate import ProcessDraws, compute_regime_means

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


def get_regime_slopes(model: "Model", draws: Draws) -> np.ndarray:
    """Return `beta` broadcast to (draws, regimes, predictors)."""
    draw_count = count_draws(draws)
    regime_count = len(model.histories.regimes)
    predictor_count = len(model.terms.labels)
    slopes = draws["beta"].reshape(draw_count, -1, predictor_count) if predictor_count else np.empty((draw_count, 1, 0))
    return np.broadcast_to(slopes, (draw_count, regime_count, predictor_count))


def compute_evolutionary_slopes(model: "Model", draws: Draws) -> np.ndarray:
    """Return the tracked predictors' optimal slopes times the lag factor, (draws, regimes, tracked)."""
    eta = draws["alpha"].reshape(count_draws(draws), -1, 1) * model.histories.height
    return get_regime_slopes(model, draws)[..., model.terms.direct :] * (1 + np.expm1(-eta) / eta)


def compute_expected_lines(
    model: "Model", draws: Draws, compute_means: Callable[..., np.ndarray] = compute_regime_means
) -> np.ndarray:
    """Return the intercept and slopes of the expected tip values, (draws, groups, 1 + predictors).

    Each is the mean of a process whose optima are that coefficient. `compute_means` averages over each group's species.
    """

    def compute_block(block: Draws, _: slice) -> np.ndarray:
        chain_draws = model.build_chains(block).draws
        likelihood_data = model.likelihood.scalar_likelihood_data
        slopes = get_regime_slopes(model, block)
        direct_count = model.terms.direct
        lines = [compute_means(likelihood_data, chain_draws)]
        for predictor in range(slopes.shape[2]):
            if predictor < direct_count and "beta" not in model.hypothesis.vary:
                lines.append(slopes[:, :1, predictor] + 0 * lines[0])
            else:
                lines.append(
                    compute_means(
                        likelihood_data, _replace_optima(model, chain_draws, slopes[..., predictor], predictor)
                    )
                )
        for predictor in range(model.terms.tracked):
            realized_slopes = compute_evolutionary_slopes(model, block)[..., predictor]
            lines[0] = (
                lines[0]
                + (lines[1 + direct_count + predictor] - realized_slopes) * block["predictor_x0"][:, predictor, None]
            )
            lines[1 + direct_count + predictor] = realized_slopes
        return np.stack(lines, -1)

    return np.concatenate(model.likelihood.map_blocks(compute_block, draws))


def _replace_optima(model: "Model", chain_draws: ProcessDraws, slopes: np.ndarray, predictor: int) -> ProcessDraws:
    p = chain_draws.p.copy()
    p[:, get_parameter_indices("theta", slopes.shape[1])] = slopes
    p[:, X0] = slopes[:, model.histories.root_regime] if predictor < model.terms.direct else 0.0
    return chain_draws._replace(
        p=p,
        sizes=chain_draws.slope_shifts[..., predictor].copy() if chain_draws.slope_shifts.size else chain_draws.sizes,
    )
