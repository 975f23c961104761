"""The process of a user's PyMC model, as its `Outline` describes it."""

from ou_pymc.core.spec import BranchEvents, ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.parameters.declaration import ParameterSpec
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import Process
from ou_pymc.processes.mean_reversion import OU_CITATION, SINGLE_OPTIMUM_CAVEAT
from ou_pymc.processes.relaxed import SHIFT_CAVEAT, SHIFT_CITATION


class CustomProcess(Process):
    @property
    def description(self) -> str:
        return "A model of your own"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        """Return no parameters, since the user's graph defines them."""
        return []

    def get_events(self, spec: ModelSpec) -> BranchEvents | None:
        return BranchEvents() if spec.outline and spec.outline.has_shifts else None

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        outline, has_regimes = spec.outline, bool(spec.histories.paintings)
        assert outline
        unmatched_reason = (
            "" if outline.is_plain or not outline.has_mean_reversion else "it has rates, offsets or errors of its own"
        )
        if outline.has_shifts:
            return ModelProperties(
                has_mean_reversion=True,
                is_neutral=False,
                caveat_if_selected=SHIFT_CAVEAT,
                unmatched_reason=unmatched_reason,
                is_custom=True,
            )
        if not outline.has_mean_reversion:
            return ModelProperties(has_regime_effects=outline.forms["sigma2"] == "regime", is_custom=True)
        caveat = "" if has_regimes or outline.by_branch else SINGLE_OPTIMUM_CAVEAT
        return ModelProperties(
            has_mean_reversion=True,
            is_neutral=False,
            has_regime_effects=has_regimes,
            caveat_if_selected=caveat,
            unmatched_reason=unmatched_reason,
            is_custom=True,
        )

    def list_citations(self, spec: ModelSpec) -> list[str]:
        assert spec.outline
        return (
            [OU_CITATION, SHIFT_CITATION]
            if spec.outline.has_shifts
            else [OU_CITATION]
            if spec.outline.has_mean_reversion
            else []
        )
