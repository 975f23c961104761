"""Construction of a `Fit` from the `pm.sample` output for a hypothesis's PyMC model."""

from typing import Any

import numpy as np

from ou_pymc.core.convergence import compute_r_hat_and_ess
from ou_pymc.core.draws import flatten_chains
from ou_pymc.core.settings import Settings
from ou_pymc.errors import InputError
from ou_pymc.inference.fit import Fit
from ou_pymc.inference.provenance import WRAP_HINT, get_group, validate_posterior
from ou_pymc.model.model import Model

MAX_Z_SCORE = 5  # in Monte Carlo standard errors, between two samples of one posterior


def wrap_posterior(model: Model, idata: Any) -> Fit:
    model.validate()
    is_verified = validate_posterior(model.build_pymc_model(), idata)
    posterior, sample_stats = (
        get_group(idata, "posterior").transpose("chain", "draw", ...),
        get_group(idata, "sample_stats"),
    )
    stats = {
        name: sample_stats[name].values
        for name in ("diverging",)
        if name in sample_stats and sample_stats[name].ndim == 2
    }
    settings = Settings(0, posterior.sizes["chain"], wrapped=True)
    fit = Fit(model, settings, model.read_posterior(posterior, stats, settings))
    if not is_verified:
        _require_same_posterior(fit, fit.refit(model))
    return fit


def _require_same_posterior(wrapped_fit: Fit, reference_fit: Fit) -> None:
    """Raise `InputError` unless the quantiles of `wrapped_fit` match `reference_fit` within Monte Carlo error."""
    samples = [
        {"the log-likelihood": flatten_chains(fit.log_joint), **fit.rows} for fit in (wrapped_fit, reference_fit)
    ]
    for name, reference in samples[1].items():
        for level in (0.1, 0.5, 0.9) if np.ptp(reference) > 0 else ():
            indicators = [
                fit.sample.by_chain(rows[name] <= np.quantile(reference, level)).astype(float)
                for rows, fit in zip(samples, (wrapped_fit, reference_fit), strict=True)
            ]
            effective_sizes = np.fmax(
                np.nan_to_num(
                    [compute_r_hat_and_ess(indicator)[1] for indicator in indicators], nan=wrapped_fit.convergence.ess
                ),
                1,
            )
            if abs(indicators[0].mean() - indicators[1].mean()) > MAX_Z_SCORE * np.sqrt(
                level * (1 - level) * np.sum(1 / effective_sizes)
            ):
                raise InputError(f"These draws of {name} are not from this model's posterior. {WRAP_HINT}")
