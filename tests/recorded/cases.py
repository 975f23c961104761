"""One case for each kind of model, on the synthetic data of 16 tips in `data/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

import ou_pymc as ou

# The rivals that `compare` adds have no public constructor. These are the only internal imports of this directory.
from ou_pymc.hypotheses.difference import Difference
from ou_pymc.hypotheses.log_scale import LogScale

DATA_DIRECTORY = Path(__file__).parent / "data"
TABLE = DATA_DIRECTORY / "traits.csv"
TREES = ou.read_trees(DATA_DIRECTORY / "trees.nwk")

# Species j has no y or z, d has no w, and b and l have no z_gaps.
ONE_TRAIT = ou.load(TREES[0], TABLE, "y", se="y_se")
NO_ERRORS = ou.load(TREES[0], TABLE, "y")
FOSSILS = ou.load(DATA_DIRECTORY / "fossil_tree.nwk", TABLE, "y", se="y_se")
TREE_SAMPLE = ou.load(TREES, TABLE, "y", se="y_se")
REPLICATES = ou.load(TREES[0], DATA_DIRECTORY / "replicates.csv", "y", replicates=True)
PREDICTOR_ERRORS = ou.load(TREES[0], TABLE, "y", se={"y": "y_se", "w": "w_se"})
TWO_TRAITS = ou.load(TREES[0], TABLE, ["y", "z"])
TWO_TRAITS_WITH_GAPS = ou.load(TREES[0], TABLE, ["y", "z_gaps"], se={"y": "y_se", "z_gaps": "z_se"})

PAINTING = ou.Painting.from_clades(
    TREES[0], {"fruit": [["a", "b"], ["n", "o"]], "seed": [["f", "g", "h"], ["k"]]}, base="leaf"
)
GROUPS = PAINTING.tip_regimes.to_dict()


def build_painted_model(data):
    painting = data.paint("diet")
    with pm.Model(coords={"regime": painting.regimes}) as model:
        ou.OrnsteinUhlenbeck(
            "y",
            data.tree,
            alpha=pm.LogNormal("alpha", -1, 0.7),
            sigma2=pm.LogNormal("sigma2", -1, 1),
            theta=pm.Normal("theta", 6, 2, dims="regime"),
            painting=painting,
            offset=pm.Normal("slope", 0, 0.5) * data.numeric("x"),
            se=data.se,
            observed=data.values,
        )
    return model


def build_shifts_model(data):
    with pm.Model() as model:
        ou.RelaxedOrnsteinUhlenbeck(
            "y",
            data.tree,
            shifts=ou.ShiftIndicators("shift", data.tree, 2),
            shift_sd=pm.LogNormal("shift_sd", 0.5, 0.5),
            alpha=pm.LogNormal("alpha", -1, 0.7),
            sigma2=pm.LogNormal("sigma2", -1, 1),
            theta=pm.Normal("theta", 6, 2),
            se=data.se,
            observed=data.values,
        )
    return model


def build_two_trait_model(data):
    painting = data.paint("diet")
    with pm.Model(coords={"regime": painting.regimes, "trait": data.traits}) as model:
        scale, correlation = pm.LogNormal("scale", 0, 0.7, dims="trait"), pm.Uniform("rho", -0.9, 0.9)
        ou.MultivariateOrnsteinUhlenbeck(
            "y",
            data.tree,
            alpha=pm.LogNormal("pull", -1, 0.7, dims="trait") * np.eye(2),
            sigma2=scale[:, None] * scale * (np.eye(2) + correlation * (1 - np.eye(2))),
            theta=pm.Normal("theta", np.array([6.0, 12.0]), 3, dims=("regime", "trait")),
            painting=painting,
            observed=data.values,
        )
    return model


class Case(NamedTuple):
    """`params` are the keywords for `hypothesis.loglik`.

    With None, neither that nor `fit_ml` is recorded: they are unsupported, or draw guided maps by MCMC.
    """

    hypothesis: ou.Hypothesis
    data: ou.Dataset
    params: Mapping[str, Any] | None = None


def map_regimes(fruit, leaf, seed):
    return {"fruit": fruit, "leaf": leaf, "seed": seed}


USER_PRIORS = {
    "half_life": pm.Gamma.dist(3, 1),
    "theta": {"fruit": pm.Uniform.dist(4, 12), "leaf": 6},
    "stationary_variance": pm.Gamma.dist(2, 3),
}
UNGUIDED_MAPS = ou.Stochastic("diet", size=4, seed=1, guided=False)
THETA, RATES = map_regimes(7.5, 6, 4.8), map_regimes(0.2, 0.35, 0.5)
SLOPES = map_regimes({"x": 0.1}, {"x": 0.3}, {"x": 0.6})
BM_PARAMS = {"sigma2": 0.3, "x0": 6}
OU_PARAMS = {"alpha": 0.4, "sigma2": 0.3, "theta": THETA}
SHIFT_PARAMS = OU_PARAMS | {"theta": 6, "shifts": {("a", "b"): 1.5, "k": -1}}
JUMP_PARAMS = BM_PARAMS | {"jumps": {("a", "b"): 1.5, "k": -1}}
LATENT_PARAMS = {"predictor_x0": [0.8], "predictor_sigma2": [[0.15]], "beta": {"w": 0.4}}
RATE_MATRIX = [[0.3, 0.1], [0.1, 0.9]]
TWO_TRAIT_BM_PARAMS = {"sigma2": RATE_MATRIX, "x0": [6, 12]}
TWO_TRAIT_THETA = map_regimes([7.5, 10], [6, 12], [4.8, 13.5])
TWO_TRAIT_OU_PARAMS = {"alpha": 0.4, "sigma2": RATE_MATRIX, "theta": TWO_TRAIT_THETA}

CASES = {
    "bm": Case(ou.BM(), NO_ERRORS, BM_PARAMS),
    "bm-by-regime": Case(ou.BM(PAINTING), ONE_TRAIT, BM_PARAMS | {"sigma2": RATES}),
    "trend": Case(ou.BM(trend=True), FOSSILS, BM_PARAMS | {"trend": 0.1}),
    "eb": Case(ou.EB(), ONE_TRAIT, BM_PARAMS | {"rate": -0.2}),
    "lambda": Case(ou.Lambda(), ONE_TRAIT, BM_PARAMS | {"lam": 0.6}),
    "np": Case(ou.NP("diet"), ONE_TRAIT, {"sigma2": 0.5, "theta": THETA}),
    "ou-painted": Case(
        ou.OU(PAINTING, root="free", vary=("alpha", "sigma2")),
        ONE_TRAIT,
        {"alpha": map_regimes(0.6, 0.2, 0.4), "sigma2": RATES, "theta": THETA, "x0": 5.5},
    ),
    "user-priors": Case(ou.OU(PAINTING, priors=USER_PRIORS), ONE_TRAIT, OU_PARAMS),
    "replicates": Case(ou.OU(root="optimum"), REPLICATES, OU_PARAMS | {"theta": 6, "within": 0.07}),
    "tree-sample": Case(ou.OU("diet", sampled=False), TREE_SAMPLE, OU_PARAMS),
    "stochastic-maps": Case(ou.OU(UNGUIDED_MAPS, sampled=False), ONE_TRAIT, OU_PARAMS),
    "guided-maps": Case(ou.OU(ou.Stochastic("diet", size=4, seed=1), sampled=False), ONE_TRAIT),
    "history-ou": Case(ou.OU("diet"), ONE_TRAIT, OU_PARAMS),
    "history-bm": Case(ou.BM(ou.Stochastic("diet", "free")), ONE_TRAIT),
    "slopes-by-regime": Case(ou.OU(PAINTING, predictors=["x"], vary="beta"), ONE_TRAIT, OU_PARAMS | {"beta": SLOPES}),
    "latent-predictor": Case(
        ou.OU(PAINTING, predictors=["w", "x"]),
        PREDICTOR_ERRORS,
        OU_PARAMS | LATENT_PARAMS | {"beta": {"w": 0.4, "x": 0.3}},
    ),
    "bm-latent-predictor": Case(ou.BM(predictors=["w"]), PREDICTOR_ERRORS, BM_PARAMS | LATENT_PARAMS),
    "tracked-predictor": Case(ou.OU(PAINTING, tracks=["w"]), PREDICTOR_ERRORS, OU_PARAMS | LATENT_PARAMS),
    "history-tracked-predictor": Case(ou.OU("diet", tracks=["w"]), PREDICTOR_ERRORS, OU_PARAMS | LATENT_PARAMS),
    "shifts": Case(ou.Shifts(2), ONE_TRAIT, SHIFT_PARAMS),
    "shifts-latent-predictor": Case(ou.Shifts(2, predictors=["w"]), PREDICTOR_ERRORS, SHIFT_PARAMS | LATENT_PARAMS),
    "slope-shifts": Case(ou.Shifts(2, predictors=["x"], vary="beta"), ONE_TRAIT, SHIFT_PARAMS | {"beta": {"x": 0.3}}),
    "variable-rates": Case(ou.VariableRates(), ONE_TRAIT, JUMP_PARAMS),
    "slope-jumps": Case(
        ou.VariableRates(jumps=2, predictors=["x"], vary="beta"), ONE_TRAIT, JUMP_PARAMS | {"beta": {"x": 0.3}}
    ),
    "convergent-shifts": Case(ou.Shifts(3, convergent=True), ONE_TRAIT, SHIFT_PARAMS),
    "custom": Case(ou.Custom(build_painted_model), ONE_TRAIT),
    "custom-shifts": Case(ou.Custom(build_shifts_model), ONE_TRAIT),
    "bm-difference": Case(
        Difference(GROUPS), ONE_TRAIT, BM_PARAMS | {"beta": {"regime fruit": 1, "regime seed": -0.5}}
    ),
    "bm-on-logs": Case(LogScale(), ONE_TRAIT, {"sigma2": 0.01, "x0": 1.8}),
    "traits-bm": Case(ou.BM(), TWO_TRAITS, TWO_TRAIT_BM_PARAMS),
    "traits-ou-shared": Case(ou.OU(PAINTING), TWO_TRAITS, TWO_TRAIT_OU_PARAMS),
    "traits-ou-each": Case(ou.OU(PAINTING, pull="each"), TWO_TRAITS, TWO_TRAIT_OU_PARAMS | {"alpha": [0.4, 0.7]}),
    "traits-ou-full": Case(
        ou.OU(pull="full"), TWO_TRAITS, {"alpha": [[0.4, 0.1], [-0.2, 0.7]], "sigma2": RATE_MATRIX, "theta": [6, 12]}
    ),
    "traits-np": Case(ou.NP("diet"), TWO_TRAITS, {"sigma2": RATE_MATRIX, "theta": TWO_TRAIT_THETA}),
    "traits-gaps": Case(ou.OU(PAINTING), TWO_TRAITS_WITH_GAPS, TWO_TRAIT_OU_PARAMS),
    "traits-history": Case(ou.OU("diet"), TWO_TRAITS, TWO_TRAIT_OU_PARAMS),
    "traits-shifts": Case(ou.Shifts(2), TWO_TRAITS),
    "traits-variable-rates": Case(ou.VariableRates(), TWO_TRAITS),
    "traits-custom": Case(ou.Custom(build_two_trait_model), TWO_TRAITS),
    "traits-bm-difference": Case(
        Difference(GROUPS),
        TWO_TRAITS,
        TWO_TRAIT_BM_PARAMS | {"beta": {"regime fruit": [1, -3], "regime seed": [-0.5, 2]}},
    ),
    "traits-bm-on-logs": Case(LogScale(), TWO_TRAITS, {"sigma2": [[0.01, 0.002], [0.002, 0.007]], "x0": [1.8, 2.5]}),
}
