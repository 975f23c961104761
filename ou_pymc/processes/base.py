"""The interface of an evolutionary process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ou_pymc.core.draws import Draws, Quantity
from ou_pymc.core.findings import Finding
from ou_pymc.core.histories import Histories
from ou_pymc.core.spec import BranchEvents, ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.kernels.scalar.process import DIFFUSION
from ou_pymc.parameters.declaration import ComponentContext, ParameterSpec
from ou_pymc.parameters.layout import ParameterLayout
from ou_pymc.phylo import Dataset

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

ROOT_DESCRIPTIONS = {
    "stationary": "The root is drawn from the stationary distribution of its regime.",
    "optimum": "The root is fixed at its regime's optimum.",
    "free": "The root is a free parameter, x0.",
}


@dataclass(frozen=True)
class Process(ABC):
    """How a trait changes along a branch, with the options of `hypothesis`. It holds no data.

    Only `description` and `list_parameters` are required. Tip noise, predictors, both samplers, maximum likelihood
    and the PyMC model follow from those.
    """

    hypothesis: Any

    kind: ClassVar[int] = DIFFUSION  # selects the kernels' branch transition
    requires_separation: ClassVar[bool] = True  # whether species at distance zero need a tip variance to differ
    has_ancestors: ClassVar[bool] = True
    supports_multiple_traits: ClassVar[bool] = True
    is_transformed: ClassVar[bool] = False  # whether `is_log_transformed` is true for some traits

    # Definition

    @property
    @abstractmethod
    def description(self) -> str:
        """The process and its root convention, in sentences."""

    @abstractmethod
    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        """Each parameter after any that its prior depends on. `data` is None when only their names are needed."""

    @property
    def constants(self) -> Mapping[str, float]:
        """The values of the kernels' roles that have no parameter. The default is zero."""
        return {}

    def compute_accrued_variance(self, at: ComponentContext) -> Any:
        """The variance that a lineage accrues over the tree's height, per unit of sigma2."""
        return at.scales.tree_height

    def is_noise_identifiable(self, data: Dataset) -> bool:
        """Whether tip noise differs from the process itself, and so is estimated by default."""
        return True

    def is_log_transformed(self, trait: Dataset) -> bool:
        """Whether the process acts on the logarithm of `trait`."""
        return False

    def select_regimes(self, histories: Histories, data: Dataset) -> Histories:
        """`histories` with the regimes that have parameters."""
        return histories

    def get_events(self, spec: ModelSpec) -> BranchEvents | None:
        """The latent events on branches, if there are any."""
        return None

    # The PyMC model

    @property
    def marginalized_parameters(self) -> set[str]:
        """The parameters that the PyMC model does not name."""
        return set()

    def define_deterministics(self, layout: ParameterLayout) -> None:  # noqa: B027
        """For one trait, add derived variables to the PyMC model on the context stack."""

    # Given parameters

    def read_params(
        self, layout: ParameterLayout, params: Mapping[str, Any], ignored_regimes: set[str]
    ) -> dict[str, np.ndarray]:
        """One draw, from the keyword arguments of `loglik`."""
        return layout.parse_params(params, self.hypothesis.label, ignored_regimes)

    # Reporting

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        return ModelProperties(
            has_regime_effects=bool(spec.histories.paintings), neutral_explanations=("tip error",) if spec.noisy else ()
        )

    def list_citations(self, spec: ModelSpec) -> list[str]:
        """Sentences for a paper that credit the model's authors."""
        return []

    @property
    def root_advice(self) -> str:
        """The remedy when the root state is not identifiable."""
        return "Merge regimes or drop a predictor"

    def derive_quantities(self, model: "Model", draws: Draws) -> dict[str, Quantity]:
        """For one trait, the parameters and their derived quantities, in the order of a summary."""
        return model.univariate_parameters.build_quantities(draws)

    def list_structural_findings(self, model: "Model") -> list[Finding]:
        """For one trait, the findings that follow from the process alone."""
        return []

    def list_estimate_findings(self, model: "Model", quantities: Mapping[str, Quantity]) -> list[Finding]:
        """The findings that follow from the estimates."""
        return []

    def list_restatements(self, name: str) -> tuple[str, ...]:
        """The derived quantities that are monotone functions of the parameter `name` alone."""
        return ()

    def restate_interval(self, name: str, interval: tuple[float, ...]) -> dict[str, tuple[float, ...]]:
        """From the estimate and limits of the parameter `name`, those of derived quantities to list beside it."""
        return {}
