"""`fit_many(by=)` against one fit for each group, and the assignment of standard errors to traits."""

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.cli import main

TREE = ou.random_tree(40, seed=3)
BM = {"BM": ou.BM()}


@pytest.fixture
def table():
    rng = np.random.default_rng(3)
    size = rng.normal(size=40)
    columns = {"x": size + rng.normal(0, 0.6, 40), "x_se": 0.6, "y": size + rng.normal(0, 0.1, 40), "y_se": 0.1}
    return pd.DataFrame(columns | {"family": ["Felidae"] * 20 + ["Canidae"] * 20}, pd.Index(TREE.tips, name="species"))


def fit_many(table, hypotheses=BM, tree=TREE, **options):
    defaults = {"traits": ["y"], "by": "family", "ml": True, "progress": False, "workers": 1}
    return ou.fit_many(tree, table, hypotheses, **defaults | options)


def count_species(rows):
    return rows[rows.error == ""].groupby("clade").species.first().to_dict()


@pytest.mark.parametrize("keyword", ["se", "variance"])
def test_groups_keep_the_errors_of_predictors(table, keyword):
    hypothesis, loading = ou.BM(predictors=["x"]), {keyword: {"x": "x_se", "y": "y_se"}}
    rows = fit_many(table, {"BM": hypothesis}, loading=loading).query("model == 'BM' and quantity == 'beta[x]'")
    data = ou.load(TREE, table, "y", **loading)
    for family, species in table.groupby("family").groups.items():
        expected = ou.fit_ml(data.subtree(species), hypothesis).summary().estimate["beta[x]"]
        assert rows.set_index("clade").estimate[family] == pytest.approx(expected, abs=1e-6)


def test_groups_reject_predictor_with_ambiguous_decimal_separator(table, tmp_path):
    table.assign(x=[f"1,{100 + 7 * index}" for index in range(40)]).to_csv(tmp_path / "traits.tsv", sep="\t")
    ungrouped, groups = (
        fit_many(tmp_path / "traits.tsv", {"BM": ou.BM(predictors=["x"])}, by=by) for by in (None, "family")
    )
    assert "decimal" in ungrouped.error.item()
    assert list(groups.error) == [ungrouped.error.item()] * 2


def test_spelling_variants_are_one_group(table):
    variants = table.assign(family=["felidae"] * 4 + ["FELIDAE "] * 3 + list(table.family[7:]))
    pd.testing.assert_frame_equal(fit_many(variants), fit_many(table))


def test_short_codes_differing_only_in_case_are_rejected(table):
    with pytest.raises(ou.InputError, match="both 'A' and 'a'"):
        fit_many(table.assign(family=["A"] * 20 + ["a"] * 20))


def test_species_without_a_group_are_reported(table):
    rows = fit_many(table.assign(family=[None, "", " ", *table.family[3:]]))
    assert count_species(rows) == {"Canidae": 20, "Felidae": 17}
    (error,) = rows.error[rows.error != ""]
    assert error.startswith("3 species")
    assert all(name in error for name in TREE.tips[:3])


def test_empty_group_column_is_rejected(table):
    with pytest.raises(ou.InputError, match="family"):
        fit_many(table.assign(family=None))


def test_replicates_of_one_species_in_two_groups_are_rejected(table):
    repeated = table.assign(y=table.y + 0.1, family=["Canidae", *table.family[1:]])
    with pytest.raises(ou.InputError, match=f"more than one family.*{TREE.tips[0]}"):
        fit_many(pd.concat([table, repeated]), loading={"replicates": True})


def test_group_zero_keeps_its_name(table):
    assert count_species(fit_many(table.assign(family=[0] * 15 + [1] * 25))) == {"0": 15, "1": 25}


def test_groups_of_different_trees_have_different_names(table, tmp_path):
    TREE.write(tmp_path / "tree.nwk")
    newick = (tmp_path / "tree.nwk").read_text().strip()
    (tmp_path / "trees.nex").write_text(f"#NEXUS\nbegin trees;\ntree one = {newick}\ntree two = {newick}\nend;\n")
    rows = fit_many(table, tree=tmp_path / "trees.nex", clades="all")
    assert set(rows.clade) == {"one: Canidae", "one: Felidae", "two: Canidae", "two: Felidae"}


@pytest.mark.parametrize("loading", [{"se": "y_se"}, {"variance": "y_se"}, {"se": {None: "y_se"}}])
def test_single_error_column_for_multiple_traits_is_rejected(table, loading):
    with pytest.raises(ou.InputError, match="which trait"):
        fit_many(table, traits=["y", "x"], loading=loading)


def test_cli_assigns_errors_by_trait(table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TREE.write("tree.nwk")
    table.to_csv("traits.csv")
    command = ["many", "tree.nwk", "traits.csv", "--trait", "y", "x", "--ml", "--workers", "1", "--out", "out", "--se"]
    assert main([*command, "y_se"]) == 1
    assert "--se TRAIT=COLUMN" in " ".join(capsys.readouterr().err.split())
    assert main([*command, "y=y_se"]) == 0
    actual = pd.read_csv("out/fits.csv").query("model == 'BM'").groupby("trait").loglik.first()
    for trait, se in (("y", "y_se"), ("x", None)):
        assert actual[trait] == pytest.approx(ou.fit_ml(ou.load(TREE, table, trait, se=se), ou.BM()).loglik, abs=1e-4)
