"""With replicates, predictors are computed for each row, and the traits of a long table are never averaged."""

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

TREE, RNG = ou.random_tree(20, 1), np.random.default_rng(1)
MASS = np.repeat(RNG.lognormal(2, 0.5, 20), 4) * RNG.lognormal(0, 0.3, 80)
ROWS = pd.DataFrame(
    {"y": MASS**0.75 * RNG.lognormal(0, 0.05, 80), "mass": MASS, "age": MASS * RNG.uniform(1, 2, 80)},
    pd.Index(np.repeat(TREE.tips, 4), name="species"),
)
IS_FIRST = np.arange(80) % 4 == 0


def average_rows(values):
    return values.groupby(level=0).mean().reindex(TREE.tips).to_numpy()


def compute_design(tables, *terms):
    predictors = ou.BM(predictors=list(terms)).terms(ou.load(TREE, tables, "y", replicates=True))
    return predictors.table(predictors.values)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("log(mass)", np.log(ROWS.mass)),
        ("I(mass / age)", ROWS.mass / ROWS.age),
        ("mass:log(age)", ROWS.mass * np.log(ROWS.age)),
        ("scale(mass)", (ROWS.mass - MASS.mean()) / average_rows(ROWS.mass).std(ddof=1)),
    ],
)
def test_terms_are_computed_per_row(term, expected):
    np.testing.assert_allclose(compute_design(ROWS, term)[0], average_rows(expected))


@pytest.mark.parametrize("term", ["mass", "I(mass)"])
def test_rows_without_the_trait_are_used_only_as_a_fallback(term):
    table = ROWS.assign(y=ROWS.y.mask(IS_FIRST))
    table.iloc[1:4, 1] = np.nan  # The first species has mass only in its row without the trait.
    expected = np.r_[MASS[0], average_rows(ROWS.mass[~IS_FIRST])[1:]]
    np.testing.assert_allclose(compute_design(table, term)[0], expected)


def test_species_level_table_combines_with_rows():
    lengths = pd.DataFrame({"length": np.arange(1.0, 21)}, list(TREE.tips))
    design = compute_design([ROWS, lengths], "log(length)", "log(mass / length)", "mass:length")
    expected = [np.log(lengths.length), average_rows(np.log(ROWS.mass)) - np.log(lengths.length)]
    np.testing.assert_allclose(design, [*expected, average_rows(ROWS.mass) * lengths.length], atol=1e-12)


def test_at_sets_a_product_of_row_values():
    data = ou.load(TREE, ROWS, "y", replicates=True)
    point = ou.BM(predictors=["log(mass) * age"]).terms(data).at(data, {"log(mass)": 2, "age": 3})
    np.testing.assert_allclose(point, [2, 3, 6])


def test_fit_many_selects_the_same_rows():
    table, hypothesis = ROWS.assign(y=ROWS.y.mask(IS_FIRST)), ou.BM(predictors=["log(mass)"])
    options = {"replicates": True, "log": True}
    reference_data = ou.load(TREE, table.dropna().assign(logged=lambda rows: np.log(rows.mass)), "y", **options)
    runner = {"workers": 1, "progress": False}
    result = ou.fit_many(TREE, table, {"BM": hypothesis}, traits=["y"], ml=True, loading=options, **runner)
    assert result.loglik.iloc[0] == pytest.approx(
        ou.fit_ml(reference_data, ou.BM(predictors=["logged"])).loglik, abs=1e-6
    )


def build_long_table(key, levels, ratio):
    """Two levels in each species, the second `ratio` times the first."""
    return ROWS[["y"]].assign(y=ROWS.y * np.tile([1, ratio], 40), **{key: np.tile(levels, 40)})


@pytest.mark.parametrize(
    ("key", "levels", "ratio"),
    [
        ("trait_name", ["tail", "wing"], 1),
        ("TraitID", [14, 3106], 1),
        ("variable", ["tail", "wing"], 1.5),
        ("measurementType", ["tail", "wing"], 1.5),
        ("Merkmal", ["leaf area", "seed mass"], 30),
        ("Merkmal", ["leaf area", "water potential"], -1),
    ],
)
def test_long_table_is_rejected_with_its_key_column(key, levels, ratio):
    table = build_long_table(key, levels, ratio).assign(sex=np.tile(["f", "f", "m", "m"], 20))
    with pytest.raises(ou.InputError, match=f"column {key} divides y.*{levels[1]}"):
        ou.load(TREE, table, "y", replicates=True)
    assert ou.load(TREE, table[table[key] == levels[0]], "y", replicates=True).counts.sum() == 40


@pytest.mark.parametrize(
    ("key", "levels", "ratio"),
    [
        ("sex", ["male", "female"], 30),
        ("site_name", ["north", "south"], 6),
        ("Geschlecht", ["m", "w"], 2),
        ("individual", ["a", "b"], 1),
        ("variable", ["rep1", "rep2"], 1),
        ("measurement", [1, 2], 1.5),
    ],
)
def test_replicates_with_a_label_column_load(key, levels, ratio):
    table = build_long_table(key, levels, ratio).assign(voucher=[f"V{index}" for index in range(80)])
    np.testing.assert_allclose(ou.load(TREE, table, "y", replicates=True).values, average_rows(table.y))
