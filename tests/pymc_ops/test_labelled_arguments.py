"""Arguments that are labelled by xarray or by PyMC's `dims` give the density of the same values in tip order."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import ou_pymc as ou
from ou_pymc.pymc_ops.arguments import build_interpreted_function

TREE = ou.random_tree(9, seed=2)
RNG = np.random.default_rng(2)
TABLE = pd.DataFrame(RNG.uniform(0.1, 1, (9, 6)), pd.Index(TREE.tips, name="species"), list("yabcde"))
SHUFFLED = TABLE.iloc[RNG.permutation(9)]
PAINTING = ou.load(TREE, TABLE.assign(diet=list("ppqqqrrrp")), "y").paint("diet")
COORDS = {"species": SHUFFLED.index, "regime": ["r", "p", "q"], "trait": ["a", "y"]}
PROCESS = {"alpha": 0.5, "sigma2": 1.0, "theta": 0.2}
LABELLERS = {
    "DataArray": lambda name, values: xr.DataArray(values),
    "Data": lambda name, values: pm.Data(name, values.to_numpy(), dims=("species", None)[: values.ndim]),
}


def compute_logp(distribution, make_arguments):
    with pm.Model(coords=COORDS) as model:
        trait = distribution("trait_values", TREE, **make_arguments())
    return build_interpreted_function([], model.logp([trait]))().item()


def compute_single_logp(make_arguments):
    return compute_logp(ou.OrnsteinUhlenbeck, lambda: PROCESS | {"observed": TABLE.y.to_numpy()} | make_arguments())


@pytest.mark.parametrize("kind", LABELLERS)
@pytest.mark.parametrize("argument", ["observed", "se", "offset"])
@pytest.mark.parametrize("distribution", ["single", "relaxed", "multivariate"])
def test_species_are_matched_by_label(distribution, argument, kind):
    shifts = {"shifts": np.arange(TREE.num_nodes - 1) == 3, "shift_sd": 1.0}
    constructor, process, columns = {
        "single": (ou.OrnsteinUhlenbeck, PROCESS, "yab"),
        "relaxed": (ou.RelaxedOrnsteinUhlenbeck, PROCESS | shifts, "yab"),
        "multivariate": (ou.MultivariateOrnsteinUhlenbeck, PROCESS | {"theta": [0, 1]}, map(list, ("ya", "bc", "de"))),
    }[distribution]
    columns = dict(zip(("observed", "se", "offset"), columns, strict=True))
    positional = process | {name: TABLE[column].to_numpy() for name, column in columns.items()}
    actual = compute_logp(
        constructor, lambda: positional | {argument: LABELLERS[kind]("values", SHUFFLED[columns[argument]])}
    )
    assert actual == pytest.approx(compute_logp(constructor, lambda: positional))


@pytest.mark.parametrize("kind", LABELLERS)
def test_unlisted_species_are_integrated_out(kind):
    subset = SHUFFLED.y.iloc[2:]
    with pm.Model(coords={"species": subset.index}) as model:
        ou.OrnsteinUhlenbeck("y", TREE, **PROCESS, observed=LABELLERS[kind]("values", subset))
    assert build_interpreted_function([], model.logp())() == pytest.approx(
        compute_single_logp(lambda: {"observed": subset})
    )


@pytest.mark.parametrize(
    "compute_offset",
    [
        lambda x: 2 * (x[:, 0] - x[:, 1].mean()),
        lambda x: x @ np.array([1.0, 2.0]),
        lambda x: (x * np.array([1.0, 2.0])).sum(1),
        lambda x: pm.math.as_tensor([1.0, 5.0])[(x[:, 0] > 0.5).astype(int)],
    ],
)
def test_expressions_keep_the_labels_of_their_inputs(compute_offset):
    actual = compute_single_logp(lambda: {"offset": compute_offset(LABELLERS["Data"]("x", SHUFFLED[["a", "b"]]))})
    expected = compute_single_logp(lambda: {"offset": compute_offset(TABLE[["a", "b"]].to_numpy())})
    assert actual == pytest.approx(expected)


def test_values_that_the_user_reordered_are_not_reordered_again():
    indices = SHUFFLED.index.get_indexer(TABLE.index)
    actual = compute_single_logp(lambda: {"offset": LABELLERS["Data"]("x", SHUFFLED.a)[indices]})
    assert actual == pytest.approx(compute_single_logp(lambda: {"offset": TABLE.a.to_numpy()}))


def test_a_sum_of_labelled_and_unlabelled_values_is_rejected():
    with pytest.raises(ou.InputError, match="unlabelled"):
        compute_single_logp(lambda: {"offset": LABELLERS["Data"]("x", SHUFFLED.a) + TABLE.b.to_numpy()})


def test_a_value_for_each_branch_may_be_built_from_labelled_regimes():
    theta, filler = np.array([1.0, 2.0, 3.0]), np.zeros(TREE.num_nodes - 3)
    with pm.Model(coords={"regime": PAINTING.regimes}) as model:
        by_branch = pm.math.concatenate([pm.Data("theta", theta, dims="regime"), filler])
        ou.OrnsteinUhlenbeck("y", TREE, **PROCESS | {"theta": by_branch}, painting=PAINTING, observed=TABLE.y)
    expected = compute_single_logp(lambda: {"painting": PAINTING, "theta": np.r_[theta, filler]})
    assert build_interpreted_function([], model.logp())() == pytest.approx(expected)


def test_a_data_array_with_an_unknown_species_is_rejected():
    with pytest.raises(ou.InputError, match="no species"):
        compute_single_logp(lambda: {"observed": SHUFFLED.y.rename(lambda name: f"other {name}").to_xarray()})


@pytest.mark.parametrize("parameter", PROCESS)
def test_regimes_are_matched_by_label(parameter):
    values = {"r": 0.3, "p": 1.0, "q": 2.0}
    expected = compute_single_logp(lambda: {"painting": PAINTING, parameter: values})
    for make_value in (pd.Series(values).to_xarray, lambda: pm.Data("v", list(values.values()), dims="regime")):
        actual = compute_single_logp(lambda make=make_value: {"painting": PAINTING, parameter: make()})
        assert actual == pytest.approx(expected)


def test_regimes_and_traits_of_multivariate_model_are_matched_by_label():
    theta = pd.DataFrame(np.arange(6.0).reshape(3, 2), COORDS["regime"], COORDS["trait"])
    sigma2, se = np.array([[1.0, 0.2], [0.2, 3.0]]), TABLE[["b", "c"]].set_axis(["y", "a"], axis=1)
    common = {"alpha": 0.5, "painting": PAINTING, "observed": TABLE[["y", "a"]]}
    positional = {"theta": theta.loc[list("pqr"), ["y", "a"]].to_numpy(), "sigma2": sigma2, "se": se.to_numpy()}

    def make_labelled():
        return common | {
            "theta": pm.Data("theta", theta.to_numpy(), dims=("regime", "trait")),
            "sigma2": pd.DataFrame(sigma2[::-1, ::-1], COORDS["trait"], COORDS["trait"]),
            "se": se[["a", "y"]],
            "observed": xr.DataArray(SHUFFLED[["y", "a"]]).T,
        }

    actual = compute_logp(ou.MultivariateOrnsteinUhlenbeck, make_labelled)
    assert actual == pytest.approx(compute_logp(ou.MultivariateOrnsteinUhlenbeck, lambda: common | positional))


@pytest.mark.parametrize(
    ("distribution", "arguments"),
    [
        (ou.OrnsteinUhlenbeck, {"dims": "species"}),
        (ou.OrnsteinUhlenbeck, {"dims": "species", "observed": SHUFFLED.y.to_numpy()}),
        (ou.MultivariateOrnsteinUhlenbeck, {"dims": ("species", "trait"), "theta": [0, 1]}),
    ],
)
def test_dims_that_would_mislabel_the_variable_are_rejected(distribution, arguments):
    with pytest.raises(ou.InputError, match=r"tree\.tips"):
        compute_logp(distribution, lambda: PROCESS | arguments)
    with pm.Model(coords=COORDS | {"species": TREE.tips}):
        assert distribution("y", TREE, **PROCESS | arguments).eval(mode="FAST_COMPILE").shape[0] == 9


def test_a_custom_fit_labels_regimes_as_its_coords_do():
    def build(data):
        with pm.Model(coords=COORDS) as model:
            theta = pm.Normal("theta", [30, 10, 20], 0.001, dims="regime")
            ou.OrnsteinUhlenbeck(
                "y", data.tree, alpha=5, sigma2=9, theta=theta, painting=PAINTING, observed=data.values
            )
        return model

    fit = ou.fit(ou.load(TREE, TABLE, "y"), ou.Custom(build), seed=1, draws=100, chains=2, progress=False)
    means = fit.idata.posterior.to_dataset().mean(["chain", "draw"]).sel(regime=list("pqr"))
    np.testing.assert_allclose([means.theta, means.optimum], [[10, 20, 30]] * 2, atol=0.01)
    assert fit.contrast("r", "p")["median"]["theta"] == pytest.approx(20, abs=0.01)
