"""Brownian motion, and the variants of it that `compare` adds as neutral rivals."""

from collections.abc import Mapping
from dataclasses import replace

from ou_pymc.core.spec import ModelSpec
from ou_pymc.core.types import ModelProperties
from ou_pymc.display import format_number
from ou_pymc.parameters.declaration import REAL_LINE, DataScales, DefaultPriorSpec, Parameterization, ParameterSpec
from ou_pymc.parameters.slopes import compute_centered_intercept
from ou_pymc.parameters.standard import SIGMA2, X0, build_intercept_prior
from ou_pymc.phylo import Dataset
from ou_pymc.processes.base import ROOT_DESCRIPTIONS, Process

# A trend is the limit of OU as alpha tends to 0 with theta = trend / alpha. At this alpha the error is below rounding.
TREND_ALPHA = 1e-40
SIGMA2_BY_REGIME = replace(SIGMA2, dims=("regime",))


def _declare_trend_parameters(data: Dataset | None) -> list[ParameterSpec]:
    """The priors are those of a regression on the tips' depths, so the root may lie far outside the data."""
    mean_depth, depth_scale = 0.0, 1.0
    if data is not None:
        depths = data.tree.depth[data.tree.tip_nodes[data.observed]]
        mean_depth, depth_scale = float(depths.mean()), float(depths.std()) if data.has_fossils else data.tree.height

    def build_trend_prior(scales: DataScales) -> DefaultPriorSpec:
        form = Parameterization(REAL_LINE, affine=lambda at: (0, scales.residual_sd / depth_scale))
        description = f"normal, mean 0, sd {format_number(scales.mean_prior_sd / depth_scale)}"
        return DefaultPriorSpec.normal("trend", description, form, scales.defaults.reach)

    def build_root_prior(scales: DataScales) -> DefaultPriorSpec:
        form = Parameterization(
            REAL_LINE,
            affine=lambda at: (compute_centered_intercept(at) - mean_depth * at.get_value("trend"), scales.residual_sd),
        )
        prior = build_intercept_prior("x0", scales)
        return prior._replace(
            form=form, description=f"{prior.description}, for the value reached at the tips' mean depth"
        )

    trend = ParameterSpec(
        "trend", "theta", build_trend_prior, {"trend": Parameterization(REAL_LINE)}, unit=1 / TREND_ALPHA
    )
    return [trend, replace(X0, default=build_root_prior)]


class BrownianProcess(Process):
    """With a rate for each regime and a trend, if the hypothesis has those."""

    @property
    def description(self) -> str:
        process = "Brownian motion: the trait drifts with no pull towards any value."
        trend = " Its mean moves steadily with time." if self.hypothesis.trend else ""
        rates = "" if self.hypothesis.regimes is None else " Each regime has its own sigma2."
        return f"{process}{trend}{rates} {ROOT_DESCRIPTIONS['free']}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        rate = SIGMA2 if self.hypothesis.regimes is None else SIGMA2_BY_REGIME
        return [rate, *(_declare_trend_parameters(data) if self.hypothesis.trend else [X0])]

    @property
    def constants(self) -> Mapping[str, float]:
        return {"alpha": TREND_ALPHA} if self.hypothesis.trend else {}

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        properties = super().get_properties(spec)
        if self.hypothesis.trend:
            advice = "Under {name} the trait moves steadily one way. Report the trend, and no optimum beyond the data."
            return properties._replace(neutral_explanations=("a trend",), advice=advice)
        advice = "Under {name} the regimes differ in their rates. Report those, and no optima."
        return (
            properties._replace(neutral_explanations=("a rate for each regime",), advice=advice)
            if properties.has_regime_effects
            else properties
        )

    @property
    def root_advice(self) -> str:
        return "Without fossils a trend cannot be told from the root" if self.hypothesis.trend else super().root_advice


class ConstantRateProcess(Process):
    """Brownian motion with one rate and no options."""

    @property
    def description(self) -> str:
        return f"Brownian motion. {ROOT_DESCRIPTIONS['free']}"

    def list_parameters(self, data: Dataset | None) -> list[ParameterSpec]:
        return [SIGMA2, X0]


class DifferenceProcess(ConstantRateProcess):
    """The tips' regimes are direct predictors."""

    @property
    def description(self) -> str:
        effects = "constant and slopes" if self.hypothesis.vary else "constant"
        return f"Brownian motion, to which each regime adds its own {effects}, beta. {ROOT_DESCRIPTIONS['free']}"

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        advice = (
            "Under {name} each regime adds a constant, and nothing draws a straying species back. Report the "
            "difference between regimes, and not a half-life."
        )
        has_slopes = bool(self.hypothesis.vary)
        explanations = "a plain difference between regimes", *(["slopes that differ"] if has_slopes else [])
        return ModelProperties(
            has_regime_effects=True,
            has_varying_slopes=has_slopes,
            is_surrogate=True,
            neutral_explanations=explanations,
            advice=advice,
        )


def can_take_logarithm(trait: Dataset) -> bool:
    return not trait.log and trait.counts is None and bool((trait.values[trait.observed] > 0).all())


class LogScaleProcess(ConstantRateProcess):
    """Brownian motion in the logarithm of each positive trait. Densities include the Jacobian."""

    is_transformed = True

    @property
    def description(self) -> str:
        return "Brownian motion in the trait's natural logarithm, in whose units the parameters are."

    def is_log_transformed(self, trait: Dataset) -> bool:
        return can_take_logarithm(trait)

    def get_properties(self, spec: ModelSpec) -> ModelProperties:
        advice = "Under {name} the trait changes in proportion to its size. Load it with log=True, and compare again."
        return ModelProperties(neutral_explanations=("the log scale",), advice=advice, is_transformed=True)
