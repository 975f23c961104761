"""The code common to univariate and multivariate maxima."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import MEMBER, Draws

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


@dataclass(frozen=True, eq=False)
class PointEstimate:
    """The kernels' parameter vector `p` at which the joint log-density of `model` has its maximum, `joint_loglik`."""

    model: "Model"
    p: np.ndarray
    joint_loglik: float

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def loglik(self) -> float:
        """Given any latent predictors."""
        predictor_density = self.model.compute_predictor_density(self.draws)[0] if self.model.terms.latent else 0.0
        return self.joint_loglik - float(predictor_density)

    @cached_property
    def member_weights(self) -> np.ndarray:
        if len(self.model.histories.members) == 1:
            return np.ones(1)
        return self.model.likelihood.compute_member_weights(
            self.model.declared_parameters.layout.to_draws(self.p[None])
        )[0]

    @cached_property
    def draws(self) -> Draws:
        """The estimate as one draw, on the tree or painting with the largest weight."""
        return self.model.declared_parameters.layout.to_draws(self.p[None]) | {
            MEMBER: np.array([self.member_weights.argmax()])
        }


def remove_distributions(model: "Model") -> "Model":
    """`model` with only the priors that are numbers, which fix a parameter. Distributions do not affect a maximum."""
    hypothesis = model.hypothesis
    return (
        model.replace(hypothesis=replace(hypothesis, priors=_select_numbers(hypothesis.priors)))
        if hypothesis.priors
        else model
    )


def _select_numbers(priors: Mapping[str, Any]) -> dict[str, Any]:
    selected = {name: _select_numbers(prior) if isinstance(prior, Mapping) else prior for name, prior in priors.items()}
    return {
        name: prior
        for name, prior in selected.items()
        if isinstance(prior, Real) or (isinstance(prior, dict) and prior)
    }
