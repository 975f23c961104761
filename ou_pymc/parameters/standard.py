"""The parameters that multiple processes share, with their default priors."""

import math

from ou_pymc.display import format_number
from ou_pymc.parameters.declaration import (
    EXPONENTIAL,
    REAL_LINE,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    SearchSpace,
    build_scaled_form,
)
from ou_pymc.parameters.slopes import compute_centered_intercept

MAX_COUPLED_TRAITS = 12  # for models with shifts, or whose likelihood does not factorize in an eigenbasis
ETA_LIMITS = (1e-7, 1e3)  # the limits of alpha times the tree's height, from Brownian motion to independent species
MIN_RELATIVE_VARIANCE = 1e-12  # a variance, relative to the trait's


def build_intercept_prior(name: str, scales: DataScales) -> DefaultPriorSpec:
    description = f"normal, mean {format_number(scales.trait_mean)}, sd {format_number(scales.mean_prior_sd)}"
    form = Parameterization(
        REAL_LINE, affine=lambda context: (compute_centered_intercept(context, name == "x0"), scales.residual_sd)
    )
    return DefaultPriorSpec.normal(name, description, form, scales.defaults.reach)


def _declare_tip_variance(name: str, bounds: tuple[float, float], starts: tuple[float, ...]) -> ParameterSpec:
    sd_form = Parameterization(power=2)
    return ParameterSpec(
        name,
        name,
        lambda scales: DefaultPriorSpec.log_normal(
            f"{name}_sd", sd_form, scales.residual_sd, scales.defaults.noise_sd, scales.defaults.noise_sd_spread
        ),
        {name: Parameterization(), f"{name}_sd": sd_form},
        SearchSpace(bounds, starts, lambda scales: (MIN_RELATIVE_VARIANCE * scales.residual_sd**2, math.inf)),
    )


# The standard deviation that accrues over the tree's height stays finite from Brownian motion to independence.
TIP_SD = build_scaled_form(
    lambda context: 1 / context.scales.hypothesis.process.compute_accrued_variance(context), power=2
)
SIGMA2 = ParameterSpec(
    "sigma2",
    "sigma2",
    lambda scales: DefaultPriorSpec.log_normal(
        "tip_sd", TIP_SD, scales.residual_sd, scales.defaults.tip_sd, scales.defaults.tip_sd_spread
    ),
    {
        "sigma2": Parameterization(),
        "sigma": Parameterization(power=2),
        "tip_sd": TIP_SD,
        "log_sigma2": Parameterization(REAL_LINE, EXPONENTIAL),
    },
    SearchSpace(
        (-14, 10), (0,), lambda scales: (MIN_RELATIVE_VARIANCE * scales.residual_sd**2 / scales.tree_height, math.inf)
    ),
)
X0 = ParameterSpec(
    "x0",
    "x0",
    lambda scales: build_intercept_prior("x0", scales),
    {"x0": Parameterization(REAL_LINE)},
    is_intercept=True,
)
THETA = ParameterSpec(
    "theta",
    "theta",
    lambda scales: build_intercept_prior("theta", scales),
    {"theta": Parameterization(REAL_LINE)},
    dims=("regime",),
    is_intercept=True,
)
NOISE = _declare_tip_variance("noise", (-14, 3), (-2, -0.3, -5))
WITHIN = _declare_tip_variance("within", (-14, 6), (-1,))
