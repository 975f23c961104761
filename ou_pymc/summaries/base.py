"""The base class of model summaries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ou_pymc.core.capabilities import Design, RegressionLines, ShiftMap
from ou_pymc.core.draws import Draws, Quantity, Sample, count_draws, select_draws
from ou_pymc.core.findings import Finding
from ou_pymc.core.types import ModelProperties, ModelWithoutPrior

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

OFFSET_DRAW_COUNT = 200


def thin_for_offsets(draws: Draws) -> Draws:
    return select_draws(draws, slice(None, None, max(count_draws(draws) // OFFSET_DRAW_COUNT, 1)))


@dataclass(frozen=True, eq=False)
class Summary(ABC):
    """The descriptions, derived quantities and findings of `model`, apart from those of its latent components."""

    model: "Model"

    @property
    @abstractmethod
    def description(self) -> str:
        """The model in sentences."""

    @cached_property
    def properties(self) -> ModelProperties:
        return self.model.process.get_properties(self.model.spec)

    @property
    def citations(self) -> list[str]:
        """Sentences for a paper that credit the model's authors."""
        return self.model.process.list_citations(self.model.spec)

    def describe_history(self) -> str:
        """Where the regimes came from. A process without ancestors uses only the tips' regimes."""
        model, description = self.model, self.model.histories.describe()
        if model.process.has_ancestors or not model.histories.paintings:
            return description
        if (column := model.hypothesis.column) is None or model.data.known_history(column):
            return f"Only the regimes at the tips are used. {description}"
        states = model.data.columns.get_states(model.data.column(column))
        return " ".join([f"Only the tip states of {states.column} are used, and no history.", *states.remarks])

    @property
    def response(self) -> str:
        """The response variable of the marginal likelihood. Evidences are comparable only if it is the same."""
        return "the species' values"

    @property
    @abstractmethod
    def optimum_name(self) -> str | None:
        """The quantity that holds each regime's optimum or mean, if there is one."""

    @property
    def design(self) -> Design | None:
        return None

    def list_undetermined(self) -> list[str]:
        """The rows that no values of the traits could determine."""
        return self.design.undetermined if self.design else []

    @abstractmethod
    def derive_quantities(self, draws: Draws) -> dict[str, Quantity]:
        """The parameters and their derived quantities, in the user's units and in the order of a summary."""

    @abstractmethod
    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None) -> list[Finding]:
        """The limits of inference that follow from the design, from any estimates, and from a posterior `sample`."""

    def compute_regime_values(self, draws: Draws) -> dict[str, np.ndarray] | None:
        """The expected values of each regime's species up to a constant, (draws, traits), if they differ."""
        quantities, regimes = self.model.derive_quantities(draws), self.model.histories.regimes
        means = quantities.get("expected_tip", None if self.properties.has_mean_reversion else quantities.get("theta"))
        if means is None:
            return None
        return dict(
            zip(regimes, means.values.reshape(count_draws(draws), len(regimes), -1).swapaxes(0, 1), strict=True)
        )

    def compute_offsets(self, draws: Draws) -> np.ndarray:
        """For each tip, the posterior mean of the predictors' effect."""
        likelihood, tips = self.model.likelihood, np.arange(self.model.data.tree.num_tips)
        return likelihood.squeeze_traits(likelihood.compute_tip_effects(thin_for_offsets(draws), tips)[0].mean(0))

    def compute_scatter(self, draws: Draws) -> np.ndarray | None:
        """With multiple traits, their covariance about an optimum under each draw."""
        return None

    def compute_lines(self, draws: Draws, shifts: ShiftMap | None = None) -> RegressionLines | None:
        """The regression lines, if there are predictors. With `shifts`, the groups are the supported shifts' clades."""
        return None

    def explain_missing_prediction(self, species: str) -> str:
        return "the model gives it no value"

    def remove_level_priors(self) -> dict[str, ModelWithoutPrior]:
        """For each of the user's priors on the trait's mean, the model without it."""
        return {}
