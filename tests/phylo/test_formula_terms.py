"""Formula terms against columns computed by hand: R's syntax, categorical levels, `at`, and replicates."""

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

TREE, RNG = ou.random_tree(30, 1), np.random.default_rng(1)
MASS, CODE, DIET = RNG.lognormal(1, 0.6, 30), np.tile([10, 2, 4], 10), np.repeat(["seed", "leaf", "insect"], 10)
TABLE = pd.DataFrame(
    {"y": RNG.normal(size=30), "age": RNG.lognormal(size=30), "code": CODE, "dose": CODE / 4, "diet": DIET}
    | dict.fromkeys(["mass", "body.mass", "bs", "C", "scale", "lambda", "np", "2"], MASS),
    pd.Index(TREE.tips, name="species"),
)
DATA = ou.load(TREE, TABLE, "y")


def compute_columns(data, *terms):
    predictors = ou.BM(predictors=list(terms)).terms(data)
    return dict(zip(predictors.labels, predictors.table(predictors.values), strict=True))


def assert_columns(actual, expected):
    assert list(actual) == list(expected)
    np.testing.assert_allclose(list(actual.values()), np.array(list(expected.values()), float), rtol=1e-11, atol=1e-13)


def compute_reference_polynomials(sample, points, degree):
    """By QR decomposition, with positive leading coefficients."""
    triangle = np.linalg.qr(np.vander(sample - sample.mean(), degree + 1, increasing=True), mode="r")
    basis = np.vander(points - sample.mean(), degree + 1, increasing=True) @ np.linalg.inv(triangle)
    return (basis * np.sign(np.diag(triangle))).T[1:]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        *((f"log({name})", {f"log({name})": np.log(MASS)}) for name in ("body.mass", "`body.mass`", "bs", "C", "np")),
        ("log(lambda):scale", {"log(lambda):scale": np.log(MASS) * MASS}),
        ("I(`2`^2)", {"I(`2` ** 2)": MASS**2}),
        ("I(1 + -mass^2 %% 3)", {"I(1 + -mass ** 2 % 3)": 1 + -(MASS**2) % 3}),
        ("log(mass, 10)", {"log(mass, 10)": np.log10(MASS)}),
        ("log(mass, base=2)", {"log(mass, base=2)": np.log2(MASS)}),
        ("center(log(mass))", {"center(log(mass))": np.log(MASS) - np.log(MASS).mean()}),
        ("scale(scale)", {"scale(scale)": (MASS - MASS.mean()) / MASS.std(ddof=1)}),
        ("scale(mass, scale=F)", {"scale(mass, scale=F)": MASS - MASS.mean()}),
        ("scale(mass, FALSE)", {"scale(mass, False)": MASS / np.sqrt(MASS @ MASS / 29)}),
        ("poly(mass, 2, raw=TRUE)", {"poly(mass, 2, raw=True)[1]": MASS, "poly(mass, 2, raw=True)[2]": MASS**2}),
        *((f"{f}(code)", {f"{f}(code)[{k}]": k == CODE for k in (4, 10)}) for f in ("C", "factor", "as.factor")),
        ("factor(dose)", {"factor(dose)[1]": CODE == 4, "factor(dose)[2.5]": CODE == 10}),
        ("C(code, Treatment(4))", {f"C(code, Treatment(4))[{k}]": k == CODE for k in (2, 10)}),
        ("relevel(factor(code), ref='10')", {f"relevel(factor(code), ref='10')[{k}]": k == CODE for k in (2, 4)}),
        ("C(code == 2)", {"C(code == 2)[True]": CODE == 2}),
        ('I(diet != "leaf")', {"I(diet != 'leaf')": DIET != "leaf"}),
    ],
)
def test_terms_equal_explicit_columns(term, expected):
    assert_columns(compute_columns(DATA, term), expected)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("log( mass )+I(age**2)", ["log(mass)", "I(age ** 2)"]),
        ("np.log10(mass):{age+1.50}", ["np.log10(mass):age + 1.5"]),
        ('C(diet, Treatment("leaf"))', ["C(diet, Treatment('leaf'))[insect]", "C(diet, Treatment('leaf'))[seed]"]),
        ("diet:`body.mass`", ["diet[insect]:body.mass", "diet[leaf]:body.mass", "diet[seed]:body.mass"]),
        ("age:diet + age", ["age", "age:diet[leaf]", "age:diet[seed]"]),
        ("(age + mass + code)^2 - mass:age", ["age", "mass", "code", "age:code", "mass:code"]),
    ],
)
def test_labels_are_stable(term, expected):
    assert list(compute_columns(DATA, term)) == expected


@pytest.mark.parametrize("origin", [0, 1e6])
def test_poly_is_orthonormal_with_one_factor_per_degree(origin):
    data = ou.load(TREE, TABLE.assign(mass=MASS + origin), "y")
    predictors = ou.BM(predictors=["poly(mass, 4)"]).terms(data)
    assert predictors.labels == predictors.factors == tuple(f"poly(mass, 4)[{degree}]" for degree in range(1, 5))
    expected = compute_reference_polynomials(MASS + origin, MASS + origin, 4)
    np.testing.assert_allclose(predictors.values, expected, atol=1e-11)


def test_poly_interacts_with_a_category():
    columns = compute_columns(DATA, "poly(mass, 2) * diet")
    assert len(columns) == 8
    expected = compute_reference_polynomials(MASS, MASS, 2)[1] * (DIET == "seed")
    np.testing.assert_allclose(columns["poly(mass, 2)[2]:diet[seed]"], expected, atol=1e-12)


def test_scale_propagates_errors_and_skips_missing_values():
    table = TABLE.assign(mass=np.r_[np.nan, MASS[1:]], error=0.1 * MASS)
    predictors = ou.BM(predictors=["scale(mass)"]).terms(ou.load(TREE, table, "y", se={"mass": "error"}))
    sd = MASS[1:].std(ddof=1)
    np.testing.assert_allclose(predictors.values[0], (table.mass - MASS[1:].mean()) / sd)
    np.testing.assert_allclose(predictors.se[0], np.r_[0, 0.1 * MASS[1:] / sd])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("C(diet, Treatment('fruit'))", "no level of diet called 'fruit'.*insect, leaf.*seed"),
        ("relevel(factor(code), ref=3)", "no level of code called '3'.*2, 4.*10"),
        ("I(diet == 'fruit')", "no level of diet called 'fruit'"),
        ("mass + mass^2", r"write I\(x\^2\)"),
        ("poly(code, 3)", "at least 4 distinct"),
        ("(mass - mass) / diet", "no column called"),
        ("poly(mass, age)", "must be a literal int"),
        ("log(poly(mass, 2))", "not supported here"),
        ("I(mass > 1 & age)", "comparisons in parentheses"),
        ("I(log(mass - 3) > 0)", "not a finite number"),
        ("scale(mass, 1, 2, 3)", r"takes the arguments \(x, center, scale\)"),
    ],
)
def test_invalid_terms_name_the_cause(term, message):
    with pytest.raises(ou.InputError, match=message):
        compute_columns(DATA, term)


def test_numeric_column_with_frequent_text_value_is_rejected():
    table = TABLE.assign(mass=[f"{value:.1f}" if index % 5 < 2 else "unknown" for index, value in enumerate(MASS)])
    with pytest.raises(ou.InputError, match=r"text where numbers are needed: 'unknown'.*missing="):
        compute_columns(ou.load(TREE, table, "y"), "mass")


@pytest.mark.parametrize(
    ("terms", "at", "expected"),
    [
        (["scale(mass)", "center(bs)"], {"mass": 4, "bs": 1}, [(4 - MASS.mean()) / MASS.std(ddof=1), 1 - MASS.mean()]),
        (["poly(mass, 3)"], {"mass": 4}, compute_reference_polynomials(MASS, np.array([4.0]), 3)[:, 0]),
        (["scale(center(mass)^2)"], {"mass": MASS.mean()}, [-MASS.var() / np.std((MASS - MASS.mean()) ** 2, ddof=1)]),
        (["mass", "I(mass^2)"], {"Mass": 4}, [4, 16]),
        (["log(mass)", "I(log(mass)^2)"], {"log(mass)": 3}, [3, 9]),
        (["{mass * age}", "code"], {"mass": 4}, [4 * TABLE.age.mean(), CODE.mean()]),
        (["I(mass^2)"], {"I(mass^2)": 5}, [5]),
    ],
)
def test_at_sets_every_dependent_factor_and_keeps_fitted_constants(terms, at, expected):
    np.testing.assert_allclose(ou.BM(predictors=terms).terms(DATA).at(DATA, at), expected, rtol=1e-10)


CATEGORICALS = TABLE.assign(
    code=pd.Categorical(CODE, [7, 10, 2, 4]),
    diet=pd.Categorical(DIET, ["seed", "leaf", "insect"], ordered=True),
    size=pd.cut(MASS, [0, 3, 100]),
)
CATEGORICAL_COLUMNS = {
    "code[2]": CODE == 2,
    "code[4]": CODE == 4,
    "diet[leaf]": DIET == "leaf",
    "diet[insect]": DIET == "insect",
    "size[(3, 100]]": MASS > 3,
}


@pytest.mark.parametrize("replicates", [False, True])
def test_categorical_uses_its_first_observed_category_as_reference(replicates):
    table = pd.concat([CATEGORICALS, CATEGORICALS.assign(y=0.0)]) if replicates else CATEGORICALS
    data = ou.load(TREE, table, "y", replicates=replicates)
    assert_columns(compute_columns(data, "code", "diet", "size"), CATEGORICAL_COLUMNS)


def test_categorical_round_trips_through_saved_fit(tmp_path):
    data = ou.load(TREE, CATEGORICALS, "y")
    ou.fit(data, ou.BM(predictors=["code"]), seed=1, draws=100, progress=False).save(tmp_path / "fit.nc")
    reopened = ou.open_fit(tmp_path / "fit.nc").data
    pd.testing.assert_frame_equal(reopened.table[["code", "diet"]], data.table[["code", "diet"]])
    assert_columns(compute_columns(reopened, "code", "diet", "size"), CATEGORICAL_COLUMNS)
