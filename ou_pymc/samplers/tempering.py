"""The marginal likelihood of a model with latent variables on the tree.

Tempered bridge sampling connects the posterior to a reference distribution in which the coordinates are normal.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import Sample
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import Evidence
from ou_pymc.kernels.scalar.gaussian_tree import LOG_2PI
from ou_pymc.kernels.walk import Tempering
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    from ou_pymc.latent.base import GibbsComponent

MIN_DRAWS, BURN_IN_DRAWS = 400, 40  # per temperature
MIN_WORK = 40_000  # nodes times draws per temperature, since extra precision is cheap on a small tree
STEP_SCALE = 1.7  # the random walk's step, in posterior standard deviations, before division by sqrt(dimension)


def estimate_tempered_evidence(
    component: "GibbsComponent",
    sample: Sample,
    settings: Settings,
    resume: Callable[..., Any],
    sweeps: int,
    constant: float = 0,
) -> Evidence:
    """Estimate the log evidence by tempered bridge sampling, starting from the last draw of each chain in `sample`.

    `resume(row, u, steps, rng)` returns a chain at that draw, with a `tempering` attribute. `constant` is the log
    normalizing constant of the latent variables' reference distribution.
    """
    from ou_pymc.samplers.bridge import estimate_tempered_bridges  # Deferred: maximum likelihood does not need ArviZ.

    u = component.parameters.compute_coordinates(sample.draws)
    cholesky_factor = (
        np.linalg.cholesky(np.atleast_2d(np.cov(u.T)) + 1e-12 * np.eye(u.shape[1])) if u.size else np.eye(0)
    )
    constant -= np.log(np.diag(cholesky_factor)).sum() + 0.5 * u.shape[1] * LOG_2PI
    normal_reference = u.mean(0), np.ascontiguousarray(np.linalg.inv(cholesky_factor))
    steps, last_rows = (
        cholesky_factor * STEP_SCALE / np.sqrt(len(cholesky_factor) or 1),
        sample.by_chain(np.arange(len(u)))[:, -1],
    )
    chains = [resume(row, u[row].copy(), steps, settings.rng(Stream.EVIDENCE, i)) for i, row in enumerate(last_rows)]
    draw_count = max(MIN_DRAWS, MIN_WORK // component.spec.data.tree.num_nodes)

    def sample_log_ratios(inverse_temperature: float) -> np.ndarray:
        for chain in chains:
            chain.tempering = Tempering(inverse_temperature, True, *normal_reference)
        return (
            np.array(map_in_threads(lambda chain: chain.run(draw_count, sweeps).log_ratios[BURN_IN_DRAWS:], chains))
            - constant
        )

    return estimate_tempered_bridges(sample_log_ratios)
