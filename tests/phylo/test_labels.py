"""Regimes from inner node labels, and alignment of paintings with a table."""

import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.errors import InputError
from ou_pymc.phylo import Painting, Tree, load, read_painting

NEWICK = "(((a:1,b:1)dry:1,c:2)wet:2,(d:3,e:3)dry:1)wet;"
TREE = Tree.from_newick(NEWICK)
TIP_REGIMES = ["dry", "wet", "wet", "dry", "ice"]


def build_dataset(tree=TREE, **columns):
    return load(tree, pd.DataFrame({"y": [1.5, 2, 4, 3, 9], **columns}, list("abcde")), "y")


def test_paint_uses_labels_for_inner_nodes_and_column_for_tips():
    data = build_dataset(habitat=TIP_REGIMES)
    expected_prefix = "(((a:{dry,1.0},b:{wet,1.0:dry,0}):{dry,1.0:wet,0},c:{wet,2.0}):{wet,2.0},"
    assert data.paint("habitat", nodes="labels").to_simmap().startswith(expected_prefix)
    assert data.paint("habitat", nodes="labels", shift_point=0.25).to_simmap() == (
        "(((a:{dry,1.0},b:{wet,0.75:dry,0.25}):{dry,0.75:wet,0.25},c:{wet,2.0}):{wet,2.0},"
        "(d:{dry,3.0},e:{ice,2.25:dry,0.75}):{dry,0.75:wet,0.25});"
    )
    assert data.paint("habitat", nodes="labels", shift_point=1).tip_regimes.tolist() == TIP_REGIMES
    assert 'regimes of habitat. Naming the column reconstructs them afresh; data.paint(column, nodes="' in data.notes[0]


def test_reconstruction_accepts_shift_point():
    data = build_dataset(habitat=["wet", "wet", "wet", "wet", "dry"])
    assert "e:{dry,1.5:wet,1.5}" in data.paint("habitat", shift_point=0.5).to_simmap()
    assert "e:{dry,3.0:wet,0}" in data.paint("habitat").to_simmap()


def test_ambiguous_tips_inherit_parent_regime():
    painting = build_dataset(habitat=[None, "wet&dry", "Dry", "wet", "wet"]).paint("habitat", nodes="labels")
    assert painting.tip_regimes.tolist() == ["dry", "dry", "dry", "wet", "wet"]
    assert "parent's regime was used for 2 species" in painting.describe()


@pytest.mark.parametrize(
    ("text", "cells", "options", "cause"),
    [
        (NEWICK.replace("dry", "").replace("wet", ""), TIP_REGIMES, {}, "no labels"),
        (NEWICK.replace("wet;", ";"), TIP_REGIMES, {}, "ancestor of a and e has no label"),
        (NEWICK, list("xxyyy"), {}, "are not the regimes of habitat"),
        (NEWICK.replace("dry", "1").replace("wet", "2"), [0, 0, 1, 0, 0], {}, "are not the regimes"),
        (NEWICK, ["wet&ice", *TIP_REGIMES[1:]], {}, "several states for a"),
        (NEWICK, TIP_REGIMES, {"shift_point": 1.5}, "from 0 to 1"),
        (NEWICK, TIP_REGIMES, {"nodes": "label"}, "no 'label'"),
    ],
)
def test_invalid_labels_raise_descriptive_error(text, cells, options, cause):
    with pytest.raises(InputError, match=cause):
        build_dataset(Tree.from_newick(text), habitat=cells).paint("habitat", **{"nodes": "labels"} | options)


def test_a_painting_read_from_labels_takes_its_tips_from_the_table(save, shuffled):
    data, painting = (
        build_dataset(shuffled(TREE, 10)[0], habitat=TIP_REGIMES, size=list("SSLLL")),
        read_painting(save(NEWICK)),
    )
    expected = build_dataset(habitat=TIP_REGIMES).paint("habitat", nodes="labels")
    assert data.align(painting)[0].to_simmap() == expected.on(data.tree).to_simmap()
    assert "for the tips, the column habitat" in data.align(painting)[0].describe()
    names = {"dry": "open"}
    assert data.align(painting.relabel(names))[0].to_simmap() == expected.relabel(names).on(data.tree).to_simmap()
    subset = build_dataset(habitat=TIP_REGIMES).subtree(list("abce"))
    assert subset.align(painting.subtree(list("abce")))[0].to_simmap() == expected.subtree(list("abce")).to_simmap()
    assert "for want of a column" in build_dataset().align(painting)[0].describe()


def test_align_rejects_ambiguous_regime_column(save):
    with pytest.raises(InputError, match=r'summer, winter.*nodes="labels"'):
        build_dataset(summer=TIP_REGIMES, winter=TIP_REGIMES[::-1]).align(read_painting(save(NEWICK)))
    with pytest.raises(InputError, match="could be those of habitat"):
        build_dataset(habitat=["wet", "wet", "ice", "ice", "ice"]).align(read_painting(save(NEWICK)))
    coded = read_painting(save(NEWICK.replace("dry", "1").replace("wet", "2")))
    assert build_dataset(regime=[1, 2, 2, 1, 1.0]).align(coded)[0].tip_regimes.tolist() == list("12211")
    with pytest.raises(InputError, match="litter"):
        build_dataset(litter=[2, 3, 1, 2, 1]).align(coded)


def test_align_reports_contradiction_with_table():
    data = build_dataset(habitat=["dry", "wet", "wet", None, "wet"])
    painting = Painting.from_clades(TREE, {"dry": ["a", "b"]}, "wet")
    expected_message = "contradicts the column habitat in 1 species: b."
    assert expected_message in " ".join(repr(ou.fit_ml(data, ou.BM(painting, merge={"dry": "open"}))).split())
    agreeing = data.paint("habitat", nodes="labels").relabel({"dry": "wet", "wet": "dry"})
    assert data.align(agreeing) == [agreeing]
    assert "contradicts" not in build_dataset().align(data.align(painting))[0].describe()


def test_count_table_is_not_a_contradiction_and_search_stops_early():
    painting = Painting.from_clades(TREE, {"1": ["a", "b"]}, "0")
    assert "column gene0" in build_dataset(gene0=[1, 0, 0, 0, 0]).align(painting)[0].describe()
    data = build_dataset(**{f"gene{i}": [1, 0, 0, 0, 0] for i in range(500)})
    assert data.align(painting)[0].contradiction == ""
    assert len(data.columns_with(painting.regimes)) < 20


def test_labels_are_preserved_by_subtree_and_write(tmp_path):
    assert TREE.subtree(list("abd")).inner_labels == ("wet", "dry", "", "", "")
    tree = Tree.from_newick(NEWICK.replace("dry", "'open grass'"))
    for name in ("t.nwk", "t.nex"):
        tree.write(tmp_path / name)
        assert ou.read_tree(tmp_path / name).inner_labels == tree.inner_labels


def test_ruminant_log_likelihood_matches_ouwie(shared):
    tree, table = shared / "neocortex/diet_nodes.nwk", shared / "neocortex/traits.csv"
    data = load(tree, table, "neocortex")
    reference_fit = ou.fit_ml(data, ou.OU(read_painting(shared / "neocortex/diet.nwk")))
    assert ou.fit_ml(data, ou.OU(read_painting(tree))).loglik == pytest.approx(reference_fit.loglik, abs=1e-6)
    # OUwie 3.0.2: OUwie.fixed(model="OUM", algorithm="invert") with its default shift.point and root.
    hypothesis = ou.OU(data.paint("diet", nodes="labels", shift_point=0.5), root="optimum")
    loglik = hypothesis.loglik(data, alpha=0.1, sigma2=0.2, theta={"Br": 9, "Gr": 10.5, "MF": 9.5})
    assert loglik == pytest.approx(-43.6592768581, abs=1e-8)
