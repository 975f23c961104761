"""Species as independent draws: the non-phylogenetic process."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ou_pymc.core.findings import Finding, NoiseConfounded
from ou_pymc.core.histories import Histories
from ou_pymc.core.spec import ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.kernels.scalar.process import INDEPENDENT
from ou_pymc.parameters.declaration import ComponentContext, ParameterSpec, SearchSpace
from ou_pymc.parameters.standard import MIN_RELATIVE_VARIANCE, SIGMA2, THETA
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import Process

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

VARIANCE = replace(
    SIGMA2, search=SearchSpace((-14, 10), (0,), lambda s: (MIN_RELATIVE_VARIANCE * s.residual_sd**2, math.inf))
)


class IndependentProcess(Process):
    kind = INDEPENDENT
    requires_separation = has_ancestors = False

    @property
    def description(self) -> str:
        return "Non-phylogenetic: species are independent, with one mean for each regime. No root is used."

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        return [VARIANCE, THETA]

    def compute_accrued_variance(self, at: ComponentContext) -> Any:
        return 1.0

    def is_noise_identifiable(self, data: Dataset) -> bool:
        return False

    def select_regimes(self, histories: Histories, data: Dataset) -> Histories:
        """Only the regimes that contain an observed species."""
        if not histories.paintings:
            return histories
        species = list(data.species)
        names = {name for painting in histories.paintings for name in painting.tip_regimes[species].unique()}
        return replace(histories, regimes=tuple(sorted(names)))

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        """With regimes it is not neutral: it is the limit of very fast adaptation."""
        caveat = (
            "Under {name} relatives are no more alike than strangers in the same regime. Very fast adaptation "
            "looks like that, and so does large measurement error."
        )
        has_regimes = bool(spec.histories.paintings)
        return ModelProperties(
            is_neutral=not has_regimes,
            has_regime_effects=has_regimes,
            has_varying_slopes=bool(self.hypothesis.vary),
            caveat_if_best=caveat,
        )

    def list_structural_findings(self, model: "Model") -> list[Finding]:
        return [NoiseConfounded(("sigma2", "noise"))] if model.spec.noisy else []
