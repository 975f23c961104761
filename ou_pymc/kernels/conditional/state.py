"""The state of the optima's sampler at a given draw."""

from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.optima.cluster_gibbs import renumber_optima
from ou_pymc.kernels.optima.optima_mcmc import OptimaSamplerConfig, build_event_table, impute_tips
from ou_pymc.kernels.optima.shift_likelihood import ShiftIndicators, apply_optimum_deviations, build_shift_lineages
from ou_pymc.kernels.scalar.events import expand_rate_classes
from ou_pymc.kernels.traits.multivariate_data import THETA, TRAIT_COUNT, MultivariateData, get_matrices
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, build_draw_lineages
from ou_pymc.kernels.traits.multivariate_likelihood import compute_derived_parameters


class SamplerInputs(NamedTuple):
    """The inputs of `run_optima_mcmc` that do not depend on the chain's state."""

    imputed: MultivariateData  # The sampler overwrites its missing and noisy values.
    observed: MultivariateData
    config: OptimaSamplerConfig


def get_theta_slice(data: MultivariateData) -> slice:
    """Return the indices in `p` of the optima's prior mean."""
    return slice(int(data.offsets[THETA]), int(data.offsets[THETA] + data.offsets[TRAIT_COUNT]))


def build_sampler_state(data: MultivariateData, draw: MultivariateDraws) -> tuple[ShiftIndicators, np.ndarray]:
    """Return the shift indicators of the single `draw`, and the deviations of its optima from their prior mean."""
    lineages = build_draw_lineages(data.forest, data.tips.shape[1], draw, 0, 0)[0]
    classes = expand_rate_classes(draw.rates[0], lineages.size)
    indicators = ShiftIndicators(lineages.optima, *(np.resize(x, lineages.size) for x in (lineages.jumped, classes)))
    if not draw.optima.size:
        return indicators, np.empty((0, data.offsets[TRAIT_COUNT]))
    return indicators, draw.optima[0, renumber_optima(indicators.optimum_indices)] - draw.p[0, get_theta_slice(data)]


@kernel
def draw_event_table(
    imputed: MultivariateData,
    observed: MultivariateData,
    p: np.ndarray,
    indicators: ShiftIndicators,
    deviations: np.ndarray,
    rng: Any,
) -> np.ndarray:
    """Return the result of `build_event_table`, with the sizes of any jumps drawn conditional on `observed`."""
    matrices = apply_optimum_deviations(get_matrices(imputed, compute_derived_parameters(imputed, p)), deviations)
    impute_tips(observed, matrices, build_shift_lineages(imputed, indicators), observed.state, imputed.tips, rng)
    return build_event_table(imputed, matrices, indicators, len(deviations) == 0, rng)
