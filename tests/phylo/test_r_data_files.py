"""R's .rds and .RData files, as written by r_data/generate.R."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

DIRECTORY = Path(__file__).parent / "r_data"
TREE = ou.Tree.from_newick("(((A_a:1,B_b:1)wet:2,C_c:3)wet:1,(D_d:2.5,E_e:2.5)dry:1.5)wet;")
MASS = [2.5, 4, 1.25, np.nan, 5.5]


@pytest.mark.parametrize("name", ["tree.rds", "list.rds", "one_of_each.RData"])
def test_phylo_is_read(name):
    tree = ou.read_tree(DIRECTORY / name)
    assert (tree.tips, tree.inner_labels) == (TREE.tips, TREE.inner_labels)
    np.testing.assert_array_equal(tree.parent, TREE.parent)
    np.testing.assert_array_equal(tree.length, TREE.length)


@pytest.mark.parametrize(("name", "titles"), [("trees.rds", ["first", "second"]), ("several.rda", ["tree", "doubled"])])
def test_multiple_trees_are_read_or_selected_by_name(name, titles):
    trees = ou.read_trees(DIRECTORY / name)
    assert [(tree.name, tree.tips, tree.height) for tree in trees] == [
        (titles[0], TREE.tips, 4),
        (titles[1], TREE.tips, 8),
    ]
    assert ou.read_tree(DIRECTORY / name, titles[1]).height == 8


def test_simmap_segments_keep_their_direction():
    painting = ou.read_painting(DIRECTORY / "simmap.rds")
    assert painting.tip_regimes.tolist() == ["wet", "wet", "dry", "wet", "wet"]
    assert painting.segment_length[painting.segment_regime == painting.regimes.index("dry")].sum() == 2


@pytest.mark.parametrize(
    ("name", "trait"),
    [
        *((f"{stem}.rds", "mass") for stem in ["data_frame", "matrix", "species_as_columns", "tibble", "data_table"]),
        ("list.rds", "mass"),
        ("one_of_each.RData", "mass"),
        ("vector.rds", None),
        ("array.rds", None),
    ],
)
def test_table_is_matched_by_species(name, trait):
    np.testing.assert_array_equal(ou.load(TREE, DIRECTORY / name, trait).values, MASS)


def test_data_frame_keeps_types_levels_and_missing_values():
    expected = pd.DataFrame(
        {
            "mass": MASS,
            "count": [2, 7, np.nan, 1, 3],
            "size": pd.Categorical(["medium", "small", None, "large", "small"], ["small", "medium", "large"], True),
            "code": pd.Categorical(["7", "10", "2", "2", "10"], ["10", "2", "7"]),
            "author": ["Smith", "Smith", "Smith", None, "Lefèvre"],
            "flies": ["TRUE", "TRUE", None, "FALSE", "TRUE"],
            "halved": np.divide(MASS, 2),
        },
        pd.Index(TREE.tips, name="species"),
    )
    pd.testing.assert_frame_equal(ou.load(TREE, DIRECTORY / "data_frame.rds", "mass").table, expected)


def test_sheet_selects_among_the_tables_of_a_workspace():
    path = DIRECTORY / "several.rda"
    with pytest.raises(ou.InputError, match=r"mass, diet.*size.*sheet=NAME"):
        ou.load(TREE, path)
    assert ou.read_table(path, sheet="diet")["diet"].dropna().to_dict() == {
        "E_e": "seed",
        "D_d": "leaf",
        "B_b": "seed",
        "A_a": "leaf",
    }
    assert ou.read_table(path, sheet="size")["size"].cat.codes.tolist() == [0, 2, -1, 0, 1]


def test_error_gives_the_export_command(tmp_path):
    truncated = tmp_path / "truncated.rds"
    truncated.write_bytes((DIRECTORY / "list.rds").read_bytes()[:200])
    for path in (truncated, DIRECTORY / "data_frame.rds"):
        with pytest.raises(ou.InputError, match=rf"{path.name}.*ape::write\.tree"):
            ou.read_tree(path)
    for path in (truncated, DIRECTORY / "tree.rds"):
        with pytest.raises(ou.InputError, match=rf"{path.name}.*write\.csv"):
            ou.read_table(path)


def test_edge_matrix_with_a_cycle_is_rejected(tmp_path):
    content = gzip.decompress((DIRECTORY / "simmap.rds").read_bytes())
    children, cyclic = (struct.pack(">4i", 7, 8, 1, last) for last in (2, 7))
    (tmp_path / "cycle.rds").write_bytes(content.replace(children, cyclic))
    with pytest.raises(ou.InputError, match="edge matrix"):
        ou.read_tree(tmp_path / "cycle.rds")
