"""The checks on a model that depend on the traits' values."""

from typing import TYPE_CHECKING

from ou_pymc.errors import Unsupported
from ou_pymc.maximization.degeneracy import require_fittable
from ou_pymc.parameters.standard import MAX_COUPLED_TRAITS

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


def validate_model(model: "Model", prior_only: bool) -> None:
    if outline := model.spec.outline:
        if prior_only and outline.improper:
            raise Unsupported(f"The prior on {outline.improper[0]} is improper, so it cannot be sampled alone.")
        return
    trait_count = len(model.data.each)
    if trait_count > MAX_COUPLED_TRAITS and model.likelihood.likelihood_data.state is not None:
        raise Unsupported(
            f"With gaps, standard errors or rates by regime, {model.label} takes at most {MAX_COUPLED_TRAITS} "
            f"traits, not {trait_count}. Use fewer, or only the species that have them all."
        )
    if not prior_only:
        require_fittable(model.reconstructed)
    _ = model.likelihood.likelihood_data, model.declared_parameters.priors  # Each raises `InputError` on invalid input.
