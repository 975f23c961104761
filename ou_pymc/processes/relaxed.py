"""Processes with latent events on any branch: OU with shifts in the optimum, and Brownian motion with jumps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ou_pymc.core.draws import Draws, Quantity
from ou_pymc.core.histories import Histories
from ou_pymc.core.spec import BranchEvents, ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.display import format_number
from ou_pymc.parameters.declaration import (
    POINT_MASS,
    ComponentContext,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    build_scaled_form,
)
from ou_pymc.parameters.slopes import compute_adapted_fraction
from ou_pymc.parameters.standard import SIGMA2, X0
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import ROOT_DESCRIPTIONS, Process
from ou_pymc.processes.mean_reversion import OU_CITATION
from ou_pymc.processes.ornstein_uhlenbeck import (
    ALPHA,
    OPTIMUM,
    RATE,
    OUProcess,
    build_optimum_prior,
    compute_optimum_affine,
)

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

SHIFT_CITATION = "Shifts in the optimum follow the relaxed model of May and Höhna 2022."
SHIFT_CAVEAT = "A shift by itself says only that a clade differs, since a jump gives living species the same means."


def _declare_expected_count(data: Dataset | None, default: float = 0) -> ParameterSpec:
    form = Parameterization((0, data.tree.num_nodes - 1 if data else math.inf))
    prior = DefaultPriorSpec("", "", form, mean=default)
    return ParameterSpec("expected", "expected", lambda scales: prior, {"expected": form}, optional=True)


def _declare_slope_sd(get_fraction: Callable[[ComponentContext], Any], suffix: str) -> ParameterSpec:
    """The sd of a shift in each slope, of which the tips reach a fraction after one tree height."""

    def build_default(scales: DataScales) -> DefaultPriorSpec:
        sd, predictor_sds = math.sqrt(2) * scales.mean_prior_sd, scales.predictor_values.std(1).tolist()
        form = build_scaled_form(lambda at: 1 / (get_fraction(at) * predictor_sds[at.component]))
        return DefaultPriorSpec(
            "slope shift", f"normal, mean 0, sd {format_number(sd)}{suffix} per sd of the predictor", form, mean=sd
        )

    return ParameterSpec(
        "slope_sd", "slope_sd", build_default, {"slope_sd": Parameterization()}, dims=("predictor",), optional=True
    )


def _build_shift_prior(scales: DataScales) -> DefaultPriorSpec:
    """A shift's effect over one tree height has the prior of any other difference between optima."""
    sd = math.sqrt(2) * scales.mean_prior_sd
    description = f"normal, mean 0, sd {format_number(sd)} / (1 - exp(-alpha T))"
    return DefaultPriorSpec(
        "shift", description, build_scaled_form(lambda at: 1 / compute_adapted_fraction(at)), mean=sd
    )


def _build_root_optimum_sd(scales: DataScales) -> DefaultPriorSpec:
    """The default prior on the root optimum is normal, so it is marginalized with the shifts' sizes."""
    sd = 0.0 if "theta" in scales.hypothesis.priors else scales.defaults.reach
    return DefaultPriorSpec("", "", build_scaled_form(lambda at: compute_optimum_affine(at)[1]), mean=sd)


ROOT_OPTIMUM = replace(OPTIMUM, default=lambda scales: build_optimum_prior(scales)._replace(family=POINT_MASS))
ROOT_OPTIMUM_SD = ParameterSpec("theta_sd", "theta_sd", _build_root_optimum_sd, optional=True)
SHIFT_SD = ParameterSpec("shift_sd", "shift_sd", _build_shift_prior, {"shift_sd": Parameterization()})
SLOPE_SHIFT_SD = _declare_slope_sd(compute_adapted_fraction, " / (1 - exp(-alpha T))")
# Under a wider prior many tiny jumps could replace the diffusion, in a second mode that chains are slow to leave.
JUMP_SD = ParameterSpec(
    "jump_sd",
    "shift_sd",
    lambda s: DefaultPriorSpec.log_normal(
        "jump_sd", Parameterization(), s.residual_sd, s.defaults.tip_sd / 2, s.defaults.tip_sd_spread / 3
    ),
    {"jump_sd": Parameterization()},
)
SLOPE_JUMP_SD = _declare_slope_sd(lambda at: 1, "")


class ShiftingProcess(OUProcess):
    """In its draws `theta` and `theta_sd` are the mean and sd of the root optimum's prior."""

    @property
    def description(self) -> str:
        hypothesis = self.hypothesis
        subject = "the optimum" + ", its slopes" * bool(hypothesis.vary) + " and the rate" * bool(hypothesis.rates)
        sharing = " A shift may reach an optimum that another lineage has." if hypothesis.convergent else ""
        process = f"Relaxed Ornstein-Uhlenbeck: {subject} may shift at the start of any branch."
        return f"{process}{sharing} {ROOT_DESCRIPTIONS[hypothesis.root]}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        root = [X0] if self.hypothesis.root == "free" else []
        slopes = [SLOPE_SHIFT_SD] if self.hypothesis.vary else []
        return [ALPHA, RATE, *root, ROOT_OPTIMUM, ROOT_OPTIMUM_SD, SHIFT_SD, *slopes, _declare_expected_count(data)]

    def select_regimes(self, histories: Histories, data: Dataset) -> Histories:
        return replace(histories, regimes=("root",))

    def get_events(self, spec: ModelSpec) -> BranchEvents:
        hypothesis = self.hypothesis
        return BranchEvents(
            False, hypothesis.rates, hypothesis.dispersion, bool(hypothesis.vary), hypothesis.convergent
        )

    @property
    def marginalized_parameters(self) -> set[str]:
        return {"theta_sd"} if "theta" in self.hypothesis.priors else {"theta", "theta_sd"}

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        return ModelProperties(
            has_mean_reversion=True,
            is_neutral=False,
            has_varying_slopes=bool(self.hypothesis.vary),
            caveat_if_selected=SHIFT_CAVEAT,
        )

    def list_citations(self, spec: ModelSpec) -> list[str]:
        return [OU_CITATION, SHIFT_CITATION]

    def derive_quantities(self, model: "Model", draws: Draws) -> dict[str, Quantity]:
        quantities = super().derive_quantities(model, {**draws, "theta": draws["root_optimum"][:, None]})
        return quantities | {"shift_sd": replace(quantities["shift_sd"], minor=True)}

    def list_extrapolated(self, spec: ModelSpec) -> tuple[str, ...]:
        return "theta", "shift_sd"


class JumpProcess(Process):
    """The kernels treat a jump as a shift that reaches the tips in full, which `shape` = 1 selects."""

    @property
    def description(self) -> str:
        rates = " Its rate may shift on any branch." if self.hypothesis.rates else ""
        slopes = " Its slopes may jump too." if self.hypothesis.vary else ""
        process = "Brownian motion with jumps: the trait drifts with no pull, and may jump on any branch."
        return f"{process}{rates}{slopes} {ROOT_DESCRIPTIONS['free']}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        expected = _declare_expected_count(data, self.hypothesis.get_expected_count(data) if data else 0)
        return [SIGMA2, X0, JUMP_SD, *([SLOPE_JUMP_SD] if self.hypothesis.vary else []), expected]

    @property
    def constants(self) -> Mapping[str, float]:
        return {"shape": 1.0}

    def get_events(self, spec: ModelSpec) -> BranchEvents:
        return BranchEvents(True, self.hypothesis.rates, self.hypothesis.dispersion, bool(self.hypothesis.vary))

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        advice = (
            "Under {name} some clades evolve faster or jump, with no pull. See where with rate_shifts(), jumps() and "
            "plot_rates, and check those species' values and their places in the tree."
        )
        has_slopes, events = bool(self.hypothesis.vary), "uneven rates and jumps" if self.hypothesis.rates else "jumps"
        explanations = events, *(["jumps in the slopes"] if has_slopes else [])
        return ModelProperties(
            has_varying_slopes=has_slopes, neutral_explanations=explanations, advice=advice, can_mimic_reversion=True
        )

    def list_citations(self, spec: ModelSpec) -> list[str]:
        return ["Brownian motion with shifts in rate and jumps is after Eastman et al. 2011."]
