import json
import pickle
from contextlib import suppress

import dendropy
import numpy as np
import pandas as pd
import pytest

from ou_pymc.errors import InputError
from ou_pymc.phylo import Dataset, Tree, example, load, read_painting, read_table, read_trees

TREE = Tree.from_newick("((Aus_bus:1,Aus_cus:1):1,(Dus_eus:1,Dus_fus:1):1);")
VALID_CSV = "species,mass,diet\nDus_eus,3.5,1\nAus_bus,1.25,0\nAus_cus,,0\nDus_fus,-4,2\n"
VALUES = [1.25, np.nan, 3.5, -4]
MATRIX = """#NEXUS
begin data; dimensions ntax=4 nchar=2; format datatype=continuous missing=?;
matrix [mass length]
Dus_eus 3.5 1
'Aus_bus' 1.25 2
Aus_cus ? 3
Dus_fus -4 4
; end;"""
STATES = "#NEXUS\nbegin data; dimensions nchar=1; matrix Aus_bus 0 Aus_cus (0 2) Dus_eus 1 Dus_fus ?; end;"


def build_table(**columns):
    return pd.DataFrame(columns, TREE.tips)


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t").replace(".", ","),
        VALID_CSV.replace(",,", ",?,").replace(",", " , "),
        VALID_CSV.replace("species", '""'),
        VALID_CSV.replace("species,", "").replace(",,", ",NA,").replace(",", " "),
        '"mass","diet"\n' + VALID_CSV.partition("\n")[2],
        "Table 1. Masses, diets\nExported,2020,May\n\n" + VALID_CSV.replace("\n", "\n,,\n") + "From the field\n",
        "".join(f",{line},\n" for line in VALID_CSV.splitlines()),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(VALID_CSV.splitlines())),
        '"species" "mass" "diet"\n"1" "Dus eus" 3.5 1\n"2" "Aus bus" 1.25 0\n"3" "Dus fus" -4 2\n',
        "mass,Art,diet\n3.5,Dus_eus,1\n1.25,aus bus ,0\n-4,Dus_fus,2\n",
    ],
)
def test_load_parses_delimited_text_variants(save, text):
    data = load(TREE, save(text), "mass")
    np.testing.assert_array_equal(data.values, VALUES)
    assert data.numeric("diet")[[0, 2, 3]].tolist() == [0, 1, 2]


def test_table_without_header_keeps_first_row(save):
    path = save("Dus_eus,3.5\nAus_bus,1.25\nDus_fus,-4\n")
    np.testing.assert_array_equal(load(TREE, path).values, VALUES)
    assert read_table(path)["1"].tolist() == [3.5, 1.25, -4]


def test_a_column_may_be_named_like_a_tip(save):
    data = load(Tree.from_newick("((x:1,y:1):1,z:2);"), save("name,y\nz,3\nx,1\ny,2\n"), "y")
    assert data.values.tolist() == [1, 2, 3]


def test_workbooks(save, tmp_path):
    frame, path = read_table(save(VALID_CSV)), tmp_path / "book.xlsx"
    frame.to_excel(path, startrow=2, startcol=1)
    pd.testing.assert_frame_equal(read_table(path), frame)
    with pd.ExcelWriter(path) as book:
        (2 * frame).to_excel(book, sheet_name="old")
        frame.to_excel(book, sheet_name="new")
    np.testing.assert_array_equal(load(TREE, path, "mass", sheet="new").values, VALUES)
    with pytest.raises(InputError, match="old, new"):
        load(TREE, path, "mass")
    with pd.ExcelWriter(path) as book:
        pd.Series(["Masses in kg"]).to_excel(book, sheet_name="about")
        frame.to_excel(book, sheet_name="data")
    np.testing.assert_array_equal(load(TREE, path, "mass").values, VALUES)
    with pytest.raises(InputError, match="workbook"):
        read_table(save("PK", "bad.xlsx"))


def test_pandas_is_joined_by_name_never_by_position():
    series = pd.Series(VALUES, TREE.tips)[::-1]
    for traits in [series, series.to_frame("y"), series.reset_index(), series.astype("Float64")]:
        np.testing.assert_array_equal(load(TREE, traits).values, VALUES)
    numbered = Tree.from_newick("((2:1,1:1):1,0:2);")
    assert load(numbered, pd.DataFrame({"tip": [1, 2, 0], "y": [5, 6, 7]})).values.tolist() == [6, 5, 7]
    with pytest.raises(InputError, match="names"):
        load(numbered, pd.Series([1.5, 2.5, 3.5]))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (VALID_CSV.replace("3.5", "3.5 kg"), {}, "text.*'3.5 kg' for Dus_eus"),
        (VALID_CSV.replace("3.5", "inf"), {}, "not finite"),
        (VALID_CSV.replace("3.5", "-999").replace("-4", "-700"), {}, "code for a missing value"),
        (VALID_CSV.replace("3.5", '"1,234"').replace("1.25", "7"), {}, "thousands"),
        (VALID_CSV.replace(",", ";").replace("3.5", "3,5").replace("1.25", "1.250"), {}, "thousands"),
        ("species,mass\nAus_bus,1,5\nAus_cus,2,5\nDus_eus,3,5\n", {}, "3 cells"),
        (VALID_CSV.replace(",", " "), {}, "Aus_cus has 2 cells"),
        (VALID_CSV.replace("diet", "mass"), {}, "more than one column"),
        (VALID_CSV.replace("Dus_eus", '"Dus_eus'), {}, "quotation"),
        (VALID_CSV.replace("Dus_eus", ""), {}, "has no species"),
        (VALID_CSV + "Aus_bus,2,0\n", {}, "several rows for Aus_bus.*replicates=True"),
        (VALID_CSV + "aus bus,2,0\n", {}, "both match"),
        (VALID_CSV.replace("us_", "us."), {}, "no species in the table.*Is 'Dus.eus'"),
        (VALID_CSV.replace("3.5", "NA"), {}, "Too few species"),
        (VALID_CSV.replace("3.5", "-4").replace("1.25", "-4"), {}, "constant"),
        (VALID_CSV, {"log": True}, "zero or negative in Dus_fus"),
        (VALID_CSV, {"se": "mass"}, "negative for Dus_fus"),
        (VALID_CSV, {"trait": "diet", "se": "mass"}, "missing or negative for Aus_cus"),
        (VALID_CSV, {"trait": "masss"}, "Did you mean 'mass'"),
        (VALID_CSV, {"trait": None}, "which column"),
        (VALID_CSV, {"clade": "Aus"}, "subtree"),
        (VALID_CSV, {"replicates": True}, "no variance within"),
        (MATRIX.replace("? 3", "3"), {}, "row of Aus_cus"),
        (MATRIX.replace("ntax=4", "ntax=5"), {}, "NTAX"),
        (MATRIX + MATRIX[6:], {}, "clade=NAME"),
    ],
)
def test_invalid_table_raises_descriptive_error(save, text, options, cause):
    with pytest.raises(InputError, match=cause):
        load(TREE, save(text), **{"trait": "mass"} | options)


@pytest.mark.parametrize("text", [VALID_CSV, MATRIX, STATES], ids=["csv", "continuous", "discrete"])
def test_corrupted_table_raises_only_input_error(save, rng, text):
    for _ in range(20):
        offset = rng.integers(len(text))
        corrupted = text[:offset] + rng.choice([*"(),;[]'\"\n\t\0 =", ""]) + text[offset + rng.choice([0, 1, 9, 999]) :]
        with suppress(InputError):
            load(TREE, save(corrupted), "mass" if text is VALID_CSV else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"se": ["b", "a"]},
        {"se": {"a": ["b", "a"]}},
        {"species": ["name", "b"]},
        {"sheet": ["one", "two"]},
        {"clade": ["x", "y"]},
    ],
    ids=str,
)
def test_list_is_rejected_for_single_name_option(tmp_path, options):
    build_table(a=[1, 2, 3, 4], b=[4, 3, 2, 1]).to_excel(tmp_path / "book.xlsx", sheet_name="one", index_label="name")
    with pytest.raises(InputError, match="Name one"):
        load(TREE, tmp_path / "book.xlsx", **{"trait": "a"} | options)


@pytest.mark.parametrize("method", ["column", "numeric", "paint", "paint_each"])
def test_dataset_method_rejects_list_of_columns(method):
    data = load(TREE, build_table(a=[1, 2, 3, 4], b=[0, 0, 1, 1]), ["a"])
    with pytest.raises(InputError, match=r"Name one .* not a list of 2 \(b, a\)"):
        getattr(data, method)(["b", "a"])


def test_inexact_and_unmatched_names_are_reported():
    series = pd.Series([1, 2, 3, 4, 5], ["aus bus", "Aus_cus", "Dus_eus", "Dus_fuss", "<b>"], name="y")
    data = load(TREE, series)
    assert data.respelled == {"aus bus": "Aus_bus"}
    assert (data.left_out, data.missing, data.species) == (("Dus_fuss", "<b>"), ("Dus_fus",), TREE.tips[:3])
    assert len(data.notes) == 4 and "Is 'Dus_fuss' the tree's Dus_fus?" in repr(data)
    assert "<b>" not in data._repr_html_()


def test_exact_name_match_takes_precedence():
    tree = Tree.from_newick("((a_b:1,A_b:1):1,c:2);")
    assert load(tree, pd.Series([1, 2, 3], ["A_b", "a_b", "C"])).values.tolist() == [2, 1, 3]
    with pytest.raises(InputError, match="could be"):
        load(tree, pd.Series([1, 2, 3], ["a b", "a_b", "c"]))


def test_joined_tables_have_usable_column_names(save):
    data = load(TREE, [save(STATES, "diet.nex"), save(MATRIX, "size.nex")], 1)
    np.testing.assert_array_equal(data.values, VALUES)
    assert [data.column(name) for name in ["size:2", 2, 3, "diet"]] == ["2", "2", "diet", "diet"]
    assert data.paint("diet").tip_regimes.tolist() == ["0", "0", "1", "1"]
    joined = load(TREE, [save(VALID_CSV, "old.csv"), build_table(mass=[4, 3, 2, 1])], "table2:mass")
    assert list(joined.table) == ["old:mass", "diet", "table2:mass"] and joined.values[0] == 4


def test_interleaved_labelled_matrix_agrees_with_dendropy(save):
    text = """#NEXUS
    begin data; dimensions ntax=2 nchar=3; format datatype=standard symbols="012" interleave;
    charstatelabels 1 diet / a b, 3 'leg count';
    matrix
    x 01
    y 2{01}

    x 2
    y 1
    ; end;"""
    frame = read_table(save(text))
    assert list(frame) == ["diet", "2", "leg count"] and frame["2"].tolist() == ["1", "(0 1)"]
    for taxon, row in dendropy.StandardCharacterMatrix.get(data=text, schema="nexus").items():
        assert frame.loc[taxon.label].iloc[[0, 2]].tolist() == ["ab2"[int(row[0].symbol)], int(row[2].symbol)]


def test_log_transform_standard_errors_and_drop():
    data = load(TREE, build_table(mass=[1, 2, 4, 8], se=[0.1, 0.1, 0.2, 2]), se="se", log=True)
    assert data.label == "log(mass)" and "delta method" in repr(data)
    assert data.values == pytest.approx(np.log([1, 2, 4, 8]))
    assert data.se == pytest.approx([0.1, 0.05, 0.05, 0.25])
    reduced = pickle.loads(pickle.dumps(data.drop("aus bus")))
    assert (data.n, reduced.n, reduced.with_trait("se").species) == (4, 3, TREE.tips[1:])
    with pytest.raises(InputError, match="Too few"):
        reduced.drop(["Dus_eus"])


def test_values_from_arrays_and_series():
    data = Dataset.from_arrays(TREE, VALUES, se=0.5)
    assert data.se.tolist() == [0.5, 0, 0.5, 0.5]
    assert data.with_values(pd.Series([1, 2, 3, 4], TREE.tips[::-1])).values.tolist() == [4, 3, 2, 1]
    with pytest.raises(InputError, match="4 finite values"):
        data.with_values([1, 2])


def test_replicates():
    names = ["Aus_bus", "Dus_eus", "Aus_bus", "Aus_bus", "Dus_fus", "Dus_fus"]
    rows = pd.DataFrame({"y": np.exp([1, 5, 2, 6, 4, np.nan]), "diet": [0, 2, 0, 0, 0, 2]}, names)
    data = load(TREE, rows, "y", log=True, replicates=True)
    np.testing.assert_allclose(data.values, [3, np.nan, 5, 4])
    assert data.counts.tolist() == [3, 0, 1, 1] and data.within_ss == pytest.approx([14, 0, 0, 0])
    assert data.drop([]).counts.tolist() == [3, 0, 1, 1]
    assert data.paint("diet").regimes == ("0", "2")  # the mean of two codes is not a state


def test_tip_names_are_matched_in_each_sampled_tree():
    other = Tree.from_newick("(('dus fus':1,Aus_cus:1):1,(Dus_eus:1,Aus_bus:1):1);")
    data = load([TREE, other], build_table(y=VALUES))
    assert data.trees[1].tips == ("Dus_fus", "Aus_cus", "Dus_eus", "Aus_bus")
    with pytest.raises(InputError, match=r"Tree 2.*Dus_fus"):
        load([TREE, TREE.subtree(TREE.tips[:3])], build_table(y=VALUES))


def test_examples():
    anoles = example("anoles")
    assert [example(name).n for name in ["anoles", "liolaemids", "flower"]] == [82, 257, 25]
    assert anoles.values[anoles.tree.tips.index("ahli")] == pytest.approx(3.96202 - 4.03913)
    assert anoles.paint("ecomorph") is anoles.paintings["ecomorph"]
    assert anoles.paint("ecomorph").tip_regimes.tolist() == anoles.table["ecomorph"].tolist()
    assert example("flower").label == "log(diameter)" and "Science" in example("flower").citation


def test_examples_equal_the_validation_data(shared):
    history = read_painting(shared / "anoles/ecomorph.simmap")
    bundled = example("anoles").paint("ecomorph").on(history.tree)
    np.testing.assert_array_equal(bundled.segment_regime, history.segment_regime)
    np.testing.assert_allclose(bundled.segment_length, history.segment_length, atol=1e-7)
    flower = load(example("flower").tree, shared / "flower/traits.csv", "log_diameter")
    np.testing.assert_allclose(example("flower").values, flower.values, atol=1e-9)


def test_reference_cases_load(shared):
    reference = json.loads((shared / "reference.json").read_text())
    for case in reference:
        options = {key: case.get(key) for key in ["trait", "se", "clade"]}
        data = load(shared / case["tree"], shared / case["traits"], **options)
        assert data.n == case.get("n", data.n)
        if case.get("painting"):
            read_painting(shared / case["painting"]).on(data.tree)


def test_published_matrices_and_samples_load(shared):
    for directory, tree, tip_count in [
        ("primates", "primates_tree.nex", 233),
        ("haemulidae", "haemulidae.nex", 49),
        ("artiodactyla", "artiodactyla.tree", 82),
    ]:
        tables = [path for path in sorted((shared / directory).glob("*.nex")) if path.name != tree]
        data = load(shared / directory / tree, tables, 1)
        assert (data.n, data.left_out) == (tip_count, ())
        assert len(data.paint(data.table.shape[1]).regimes) > 1
    trees = read_trees(shared / "vertebrates/trees.nex")
    assert len(trees) == 66
    for tree in trees[::13]:
        assert not load(trees, shared / "vertebrates/traits.nex", clade=tree.name).notes
    sample = read_trees(shared / "anoles100/posterior_trees.nex")
    assert len(load(sample, shared / "anoles100/traits.csv").trees) == 100
