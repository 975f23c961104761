"""Brownian motion whose rate declines exponentially from the root."""

import math
from typing import Any

from ou_pymc.kernels.scalar.process import EARLY_BURST
from ou_pymc.parameters.arithmetic import compute_mean_decay
from ou_pymc.parameters.declaration import (
    LN2,
    ComponentContext,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    SearchSpace,
    build_scaled_form,
    compute_half_life_coordinates,
)
from ou_pymc.parameters.standard import SIGMA2, X0
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import ROOT_DESCRIPTIONS, Process

MAX_DECLINE, MIN_DECLINE = 50, 1e-7  # of -rate * tree height
RATE = ParameterSpec(
    "rate",
    "shape",
    lambda s: DefaultPriorSpec.log_normal(
        "rate_half_life",
        build_scaled_form(lambda at: -LN2, power=-1),
        s.tree_height,
        s.defaults.half_life,
        s.defaults.half_life_spread,
    ),
    {"rate": Parameterization((-math.inf, 0.0))},
    SearchSpace(
        compute_half_life_coordinates(MAX_DECLINE, MIN_DECLINE),
        compute_half_life_coordinates(1, 0.01, 8),
        lambda s: (-MAX_DECLINE / s.tree_height, -MIN_DECLINE / s.tree_height),
        {"upper": "there is no decline, and the model is Brownian motion"},
    ),
    has_closed_support=True,
)


class EarlyBurstProcess(Process):
    kind = EARLY_BURST
    supports_multiple_traits = False

    @property
    def description(self) -> str:
        return f"Early burst: Brownian motion whose rate declines from the root. {ROOT_DESCRIPTIONS['free']}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        return [RATE, SIGMA2, X0]

    def compute_accrued_variance(self, at: ComponentContext) -> Any:
        return at.scales.tree_height * compute_mean_decay(-at.scales.tree_height * at.get_value("rate"))
