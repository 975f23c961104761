"""The detection of values for which the likelihood is unbounded."""

from typing import TYPE_CHECKING

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import LEAF, REGIME
from ou_pymc.kernels.methods import VALUE
from ou_pymc.parameters.tips import has_exact_fit, require_separated_tips

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


def require_fittable(model: "Model") -> None:
    """Raise `InputError` if a model with declared parameters and a fixed history fits its data exactly."""
    for marginal in model.marginals:
        _require_residual_variance(marginal)
    if model.is_multivariate:
        _require_full_rank_covariance(model)


def _require_residual_variance(model: "Model") -> None:
    parameters, data = model.univariate_parameters, model.data
    layout, values = parameters.layout, parameters.tips[VALUE]
    if parameters.has_exact_tips:
        require_separated_tips(data, model.spec.root != "stationary", data.values)
    group_count = len(model.histories.regimes) if "theta" in layout else 1
    has_ties = len(set(values[: group_count + 1].tolist())) <= group_count  # Otherwise means alone cannot fit them.
    if not (model.terms.labels or has_ties) or data.se.any() or model.terms.se.any() or "within" in layout:
        return
    free_names = {name for name, _, _ in parameters.priors.free}
    if "noise" in layout.keys() - free_names or not free_names & {"alpha", "sigma2"}:
        return
    links = model.likelihood.likelihood_data.forest.links[0]
    if has_exact_fit(parameters.tips, links[REGIME, links[LEAF, : values.size]] % group_count):
        cause = "an exact function of the predictors" if model.terms.labels else "constant within each regime"
        raise InputError(
            f"{model.label} explains {data.label} exactly, since it is {cause}, so the likelihood has no maximum. "
            "Check that the right columns were chosen, or give the trait's standard errors."
        )


def _require_full_rank_covariance(model: "Model") -> None:
    d, is_independent = len(model.marginals), model.hypothesis.independent
    species_count, design = min(trait.n for trait in model.data.each), model.marginals[0].summary.design
    assert design
    if species_count <= (limit := design.rank + (0 if is_independent else d - 1)):
        raise InputError(
            f"Too few species for {model.label}: species_count={species_count} must exceed {limit} (design rank "
            f"{design.rank}, trait_count={d}). Use fewer traits or regimes."
        )
    tips = model.parameters.tips[:, model.multivariate_likelihood.is_present.all(1)]
    if is_independent or tips.shape[1] <= len(tips) - d or tips[d : 2 * d].any():
        return
    columns = np.delete(tips, slice(d, 2 * d), 0)
    columns = (columns - columns.mean(1, keepdims=True)) / (columns.std(1, keepdims=True) + 1e-300)
    eigenvalues, eigenvectors = np.linalg.eigh(columns @ columns.T / columns.shape[1])
    is_collinear = np.abs(eigenvectors[:d, eigenvalues < 1e-10]).max(1, initial=0) > 1e-3
    if is_collinear.any():
        raise InputError(
            f"Among {format_list(list(np.array(model.data.traits)[is_collinear]), 20)}, one is an exact "
            "combination of the others or of the predictors, so the likelihood has no maximum. Leave one out."
        )
