"""Pagel's lambda."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.findings import Finding, NoiseConfounded
from ou_pymc.kernels.prior import LOGIT_NORMAL
from ou_pymc.kernels.scalar.process import LAMBDA
from ou_pymc.parameters.declaration import DefaultPriorSpec, Parameterization, ParameterSpec, SearchSpace
from ou_pymc.parameters.layout import ParameterLayout
from ou_pymc.parameters.standard import SIGMA2, X0
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import ROOT_DESCRIPTIONS, Process

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

FRACTION = Parameterization((0.0, 1.0))
LAM = ParameterSpec(
    "lam",
    "shape",
    lambda s: DefaultPriorSpec(
        "lam", "logit-normal, median 0.5, 95% in 0.007 to 0.993", FRACTION, "lam", LOGIT_NORMAL, 0, 2.5
    ),
    {"lam": FRACTION},
    SearchSpace(
        (-16, 16),
        (0, 4, -3),
        lambda s: (0, 1),
        {"lower": "species are independent", "upper": "the model is Brownian motion"},
    ),
    has_closed_support=True,
)


class LambdaProcess(Process):
    kind = LAMBDA
    requires_separation = supports_multiple_traits = False

    @property
    def description(self) -> str:
        process = "Pagel's lambda: Brownian motion in which relatives resemble each other less."
        return f"{process} {ROOT_DESCRIPTIONS['free']}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        return [LAM, SIGMA2, X0]

    def is_noise_identifiable(self, data: Dataset) -> bool:
        return data.has_fossils

    def read_params(
        self, layout: ParameterLayout, params: Mapping[str, Any], ignored_regimes: set[str]
    ) -> dict[str, np.ndarray]:
        params = {"lam" if name == "lambda" else name: value for name, value in params.items()}
        return super().read_params(layout, params, ignored_regimes)

    def list_structural_findings(self, model: "Model") -> list[Finding]:
        is_confounded = model.spec.noisy and not model.data.has_fossils
        return [NoiseConfounded(("sigma2", "noise", "lam"))] if is_confounded else []
