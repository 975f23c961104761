"""The Ornstein-Uhlenbeck process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import Draws, Quantity, list_product_labels
from ou_pymc.core.findings import Finding
from ou_pymc.core.spec import ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import PREDICTORS
from ou_pymc.likelihoods.lines import compute_evolutionary_slopes, compute_expected_lines
from ou_pymc.parameters.arithmetic import compute_mean_decay
from ou_pymc.parameters.declaration import (
    LN2,
    REAL_LINE,
    ComponentContext,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    SearchSpace,
    build_scaled_form,
    compute_half_life_coordinates,
)
from ou_pymc.parameters.layout import ParameterLayout, parse_components
from ou_pymc.parameters.slopes import compute_adapted_fraction, compute_centered_intercept, compute_pivot_effect
from ou_pymc.parameters.standard import ETA_LIMITS, SIGMA2, THETA, X0, build_intercept_prior
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import ROOT_DESCRIPTIONS, Process
from ou_pymc.processes.mean_reversion import (
    ALPHA_PARAMETERIZATIONS,
    MOVING_OPTIMUM_CAVEAT,
    OU_CITATION,
    SINGLE_OPTIMUM_CAVEAT,
    TRACKING_CITATION,
    derive_reversion_quantities,
    list_half_life_findings,
)

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


def compute_optimum_affine(at: ComponentContext) -> tuple[Any, Any]:
    """The optimum as `offset + scale * x`, where x is the value reached from the root in one tree height.

    A prior on x allows the distant optima of weak selection. The root regime's optimum is reached at once.
    """
    level, sd, root = compute_centered_intercept(at), at.scales.residual_sd, at.scales.root_regime
    if "x0" not in at.resolved and at.regime == root:
        return level, sd
    origin, fraction = (
        at.get_value("x0") if "x0" in at.resolved else at.resolved["theta"][root],
        compute_adapted_fraction(at),
    )
    if at.scales.hypothesis.slopes_by_regime or at.scales.terms.tracked:  # As an intercept under this regime's slopes.
        origin = origin + compute_pivot_effect(at.in_root_regime, "x0" not in at.resolved) - compute_pivot_effect(at)
    return origin + (level - origin) / fraction, sd / fraction


def build_optimum_prior(scales: DataScales) -> DefaultPriorSpec:
    prior = build_intercept_prior("theta", scales)._replace(
        form=Parameterization(REAL_LINE, affine=compute_optimum_affine)
    )
    if scales.regime_count == 1 and scales.hypothesis.root != "free":
        return prior
    return prior._replace(description=f"{prior.description}, for the value reached from the root in one tree height")


HALF_LIFE = build_scaled_form(lambda at: LN2, power=-1)
ALPHA = ParameterSpec(
    "alpha",
    "alpha",
    lambda s: DefaultPriorSpec.log_normal(
        "half_life", HALF_LIFE, s.tree_height, s.defaults.half_life, s.defaults.half_life_spread
    ),
    {
        "alpha": Parameterization(),
        "half_life": HALF_LIFE,
        "eta": build_scaled_form(lambda at: 1 / at.scales.tree_height),
    },
    SearchSpace(
        compute_half_life_coordinates(*reversed(ETA_LIMITS)),
        compute_half_life_coordinates(1, 1e-3, 0.1, 4, 15, 60),
        lambda s: (ETA_LIMITS[0] / s.tree_height, ETA_LIMITS[1] / s.tree_height),
        {"lower": "OU has become Brownian motion", "upper": "species are in effect independent"},
        compute_half_life_coordinates(1e-3, 1, 15),
    ),
)
RATE = replace(
    SIGMA2, forms={**SIGMA2.forms, "stationary_variance": build_scaled_form(lambda at: 2 * at.get_value("alpha"))}
)
OPTIMUM = replace(THETA, default=build_optimum_prior)


class OUProcess(Process):
    @property
    def description(self) -> str:
        vary = self.hypothesis.vary
        varying = f" Each regime has its own {' and '.join(vary)}." if vary else ""
        process = "Ornstein-Uhlenbeck: the trait is pulled towards the optimum of its regime."
        return f"{process}{varying} {ROOT_DESCRIPTIONS[self.hypothesis.root]}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        rates = [
            replace(rate, dims=("regime",)) if rate.name in self.hypothesis.vary else rate for rate in (ALPHA, RATE)
        ]
        return [*rates, *([X0] if self.hypothesis.root == "free" else []), OPTIMUM]

    def compute_accrued_variance(self, at: ComponentContext) -> Any:
        return at.scales.tree_height * compute_mean_decay(2 * at.scales.tree_height * at.get_value("alpha"))

    def define_deterministics(self, layout: ParameterLayout) -> None:
        import pymc as pm

        model = pm.modelcontext(None)
        if "half_life" not in model.named_vars:
            pm.Deterministic("half_life", LN2 / model["alpha"], dims=layout["alpha"].spec.dims or None)

    def read_params(
        self, layout: ParameterLayout, params: Mapping[str, Any], ignored_regimes: set[str]
    ) -> dict[str, np.ndarray]:
        params = dict(params)
        if "half_life" in params and "alpha" not in params:
            half_life = parse_components(layout["alpha"], params.pop("half_life"), self.hypothesis.label, set())
            params["alpha"] = LN2 / half_life
        draw = super().read_params(layout, params, ignored_regimes)
        if self.hypothesis.root == "stationary" and not draw["alpha"].all():
            raise InputError("alpha must be above zero, or the root has no stationary distribution.")
        return draw

    # Reporting

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        has_regimes, has_slopes = bool(spec.histories.paintings), self.hypothesis.slopes_by_regime
        caveat = MOVING_OPTIMUM_CAVEAT if spec.terms.tracked else "" if has_regimes else SINGLE_OPTIMUM_CAVEAT
        return ModelProperties(
            has_mean_reversion=True,
            is_neutral=False,
            has_regime_effects=has_regimes,
            has_varying_slopes=has_slopes,
            caveat_if_selected=caveat,
        )

    def list_citations(self, spec: ModelSpec) -> list[str]:
        return [OU_CITATION, *([TRACKING_CITATION] if spec.terms.tracked else [])]

    @property
    def root_advice(self) -> str:
        return "Without fossils the root cannot be told from the optima: use root='stationary'"

    def derive_quantities(self, model: "Model", draws: Draws) -> dict[str, Quantity]:
        parameters, predictors, regimes = super().derive_quantities(model, draws), model.terms, model.histories.regimes
        has_slopes, quantities = self.hypothesis.slopes_by_regime, {"theta": parameters["theta"]}
        if model.histories.paintings:
            lines = compute_expected_lines(model, draws)
            means = lines @ np.append(1, model.parameters.tips[PREDICTORS:].mean(1))
            quantities["expected_tip"] = Quantity("expected_tip", means, "regime", regimes)
        quantities |= {name: parameters[name] for name in ("x0", "beta") if name in parameters}
        if has_slopes and predictors.direct:
            slopes, axes = lines[..., 1 : 1 + predictors.direct], {"direct": predictors.labels[: predictors.direct]}
            quantities["expected_slope"] = _build_slope_quantity("expected_slope", slopes, regimes, axes)
        if predictors.tracked:
            slopes, axes = (
                compute_evolutionary_slopes(model, draws),
                {"tracked": predictors.labels[predictors.direct :]},
            )
            slopes = slopes if has_slopes or "alpha" in self.hypothesis.vary else slopes[:, :1]
            quantities["evolutionary_slope"] = _build_slope_quantity("evolutionary_slope", slopes, regimes, axes)
        optima = None if has_slopes else parameters["theta"]  # Their differences then depend on the predictors.
        rates = derive_reversion_quantities(parameters["alpha"], parameters["sigma2"], optima, model.histories.height)
        return quantities | rates | parameters

    def list_extrapolated(self, spec: ModelSpec) -> tuple[str, ...]:
        """The quantities that a long half-life leaves undetermined."""
        if spec.terms.tracked or self.hypothesis.slopes_by_regime:
            return "theta", "beta"
        return ("theta",) if len(spec.histories.regimes) > 1 else ()

    def list_estimate_findings(self, model: "Model", quantities: Mapping[str, Quantity]) -> list[Finding]:
        if self.hypothesis.priors and not model.declared_parameters.is_free("alpha"):
            return []
        return list_half_life_findings(
            quantities, model.data, model.histories.height, self.list_extrapolated(model.spec)
        )

    def list_restatements(self, name: str) -> tuple[str, ...]:
        return ALPHA_PARAMETERIZATIONS[1:] if name == "alpha" else ()

    def restate_interval(self, name: str, interval: tuple[float, ...]) -> dict[str, tuple[float, ...]]:
        with np.errstate(divide="ignore"):
            return {"half_life": tuple(LN2 / np.array(interval)[[0, 2, 1]])} if name == "alpha" else {}


def _build_slope_quantity(
    name: str, values: np.ndarray, regimes: tuple[str, ...], axes: Mapping[str, tuple[str, ...]]
) -> Quantity:
    """`values` are (draws, regimes or 1, predictors), and `axes` labels the predictors."""
    grid = {**({"regime": regimes} if values.shape[1] > 1 else {}), **axes}
    return Quantity(
        name, values.reshape(len(values), -1), "_".join(grid), list_product_labels(grid), headline=True, grid=grid
    )
