"""Sampling and evidence normalization specific to a `Custom` model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ou_pymc.core.convergence import Convergence
from ou_pymc.core.draws import Sample, flatten_chains
from ou_pymc.core.outline import COORDINATES, NORMALIZER
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import Evidence
from ou_pymc.display import format_list
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.parameters.custom import CustomParameters

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MAX_EVIDENCE_ERROR = 1.0  # in log units


def sample_with_pymc(model: "Model", settings: Settings) -> tuple[Any, dict[str, np.ndarray]]:
    """The draws and sampler statistics from the step methods that PyMC assigns, for a graph without a gradient."""
    import pymc as pm

    parameters = cast(CustomParameters, model.parameters)
    graph, draw_count, seed = parameters.graph, settings.draws or 1000, settings.rng(Stream.SAMPLER)
    if model.spec.held_out or (settings.prior_only and not graph.has_forward_prior):
        raise Unsupported(
            f"{model.label} cannot be sampled without some of its data, since {parameters.outline.nuts_obstacle}."
        )
    if settings.prior_only:
        names = [variable.name for variable in graph.free]
        idata = pm.sample_prior_predictive(settings.chains * draw_count, graph.model, names, random_seed=seed)
        return idata["prior"].dataset, {}
    options = {"chains": settings.chains, "cores": 1, "quiet": not settings.progress}
    idata = pm.sample(draw_count, tune=settings.tune or 1000, model=graph.model, random_seed=seed, **options)
    stats = {name: values.to_numpy() for name, values in idata["sample_stats"].items() if name == "diverging"}
    return idata["posterior"].dataset, stats


def estimate_normalizer(model: "Model", settings: Settings) -> Evidence:
    """The evidence of the graph without the trait, which includes the normalizing constant of its prior."""
    from ou_pymc.samplers.bridge import estimate_student_t_bridge
    from ou_pymc.samplers.nuts import sample_nuts

    parameters = cast(CustomParameters, model.parameters)
    outline = parameters.outline
    if outline.nuts_obstacle or outline.improper:
        cause = outline.nuts_obstacle or f"the prior on {outline.improper[0]} is improper"
        raise Unsupported(f"{model.label} has no marginal likelihood here, since {cause}.")
    if not (outline.others or parameters.graph.unnormalized):
        return Evidence(0.0, 0.0)

    def collect_sample(u: np.ndarray, stats: Mapping[str, np.ndarray]) -> Sample:
        convergence = Convergence.from_series(np.moveaxis(u, -1, 0), divergences=int(stats["diverging"].sum()))
        return Sample(len(u), {COORDINATES: flatten_chains(u)}, convergence)

    message = f"{model.label} did not converge without the trait, which its evidence needs."
    if names := [variable.name for variable in parameters.graph.unnormalized]:
        message += f" The prior on {format_list(names)} may be improper."
    target = parameters.build_target(model, False, NORMALIZER)
    try:
        sample = sample_nuts(target, replace(settings.with_automatic_length(), progress=False), collect_sample)
    except InputError as error:  # An improper density can overflow the sampler.
        raise Unsupported(message) from error
    if sample.convergence.faults:
        raise Unsupported(message)
    log_posterior = partial(parameters.compute_log_posterior, model, terms=NORMALIZER)
    return estimate_student_t_bridge(
        sample.by_chain(sample.draws[COORDINATES]), log_posterior, settings.rng(Stream.EVIDENCE, 1)
    )


def require_precise_evidence(model: "Model", sample: Sample, evidence: Evidence) -> None:
    if evidence.error > MAX_EVIDENCE_ERROR:
        raise Unsupported(
            f"The marginal likelihood of {model.label} cannot be found to within {MAX_EVIDENCE_ERROR:g} log unit, with "
            f"{sample.draws[COORDINATES].shape[1]:,} parameters. Use more draws, or fewer parameters."
        )
