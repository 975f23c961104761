"""Trees and tables in the formats that other programs write."""

import bz2
import gzip
import json
import re
import zipfile

import dendropy
import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.errors import InputError
from ou_pymc.phylo import Tree, load, random_tree, read_table, read_tree, read_trees, source

DATED = "((Aus_bus:1,Aus_cus:1):2,(Dus_eus:2,(Dus_fus:1.5,Gus_hus:1.5):0.5):1);"
TREE = Tree.from_newick(DATED)
MASS = [1.25, 2.5, 3.75, 4.5, 7.0]
TABLE = "species,mass\n" + "".join(f"{tip},{mass}\n" for tip, mass in zip(TREE.tips, MASS, strict=True))
NEXUS = f"#NEXUS\nbegin trees;\ntree one = {DATED}\nend;\n"
UNROOTED = "(Aus_bus:0.02,Aus_cus:0.05,(Dus_eus:0.11,(Dus_fus:0.03,Gus_hus:0.04)90:0.01)100:0.07);"
ANCESTRAL = DATED.replace("Dus_eus:2", "(Dus_eus:1.5)Dus_vetus:0.5")


def format_table(cells, delimiter=",", **other_columns):
    """Return CSV text with `cells` in column `y`."""
    return pd.DataFrame({"y": cells, **other_columns}, TREE.tips).to_csv(sep=delimiter, index_label="species")


def format_nexml(tree):
    return dendropy.Tree.get(data=tree.to_newick(), schema="newick", preserve_underscores=True).as_string("nexml")


def format_phyloxml(tree):
    def format_clade(node):
        children = "".join(map(format_clade, np.flatnonzero(tree.parent == node)))
        content = children or f"<name>{tree.clade(node)[0]}</name>"
        return f"<clade><branch_length>{tree.length[node]}</branch_length>{content}</clade>"

    return (
        f'<phyloxml xmlns="http://www.phyloxml.org"><phylogeny rooted="true">{format_clade(0)}</phylogeny></phyloxml>'
    )


def write_compressed(path, content):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, content)
            archive.writestr(f"__MACOSX/._{path.stem}", "resource fork")
    else:
        path.write_bytes({".gz": gzip, ".bz2": bz2}[path.suffix].compress(content))
    return path


TREE_FORMATS = {
    "counts": "  5  1\n\n" + DATED,
    "marked unrooted": "[&U] " + DATED,
    "utree": NEXUS.replace("tree one", "UTREE 1"),
    "no end": NEXUS.removesuffix("end;\n"),
    "end without semicolon": NEXUS.removesuffix(";\n"),
    "notice": NEXUS + "<b>Notice</b>: it's [not; \"all right; to begin with\n",
    "old Mac": NEXUS.replace("\n", "\r"),
    "nexml": format_nexml(TREE),
    "phyloxml": format_phyloxml(TREE),
}
TABLE_FORMATS = {
    "hash": "# Masses, measured, in kg\n# " + TABLE,
    "savetxt": "# Masses in kg\n# " + TABLE.replace(",", " "),
    "binomial": TABLE.replace("species", "Gattung,Art").replace("_", ","),
    "epithet first": re.sub(r"(\w+)_(\w+),(.*)", r"\2,\3,\1", TABLE).replace("mass", "mass,genus"),
    "twins": TABLE.replace("\n", ",a,b\n").replace("mass,a,b", "mass,note,note"),
    "across": f"gene,{','.join(TREE.tips)}\nother,1,2,3,4,6\nmass,{','.join(map(str, MASS))}\n",
    "across from R": f"{' '.join(TREE.tips)}\nother 1 2 3 4 6\nmass {' '.join(map(str, MASS))}\n",
    "across, annotated": f"Counts\n,id,length,{','.join(TREE.tips)}\n1,a,9,1,2,3,4,6\n2,mass,8,{str(MASS)[1:-1]}\n",
}


@pytest.mark.parametrize("form", TREE_FORMATS)
def test_read_tree_parses_format_variants(save, form):
    assert read_tree(save(TREE_FORMATS[form])).to_newick() == TREE.to_newick()


@pytest.mark.parametrize("form", TABLE_FORMATS)
def test_load_parses_table_format_variants(save, form):
    path = save(TABLE_FORMATS[form])
    assert load(TREE, path, "mass").values.tolist() == MASS


@pytest.mark.parametrize("form", ["hash", "binomial", "twins", "across"])
def test_load_accepts_read_table_output(save, form):
    assert load(TREE, read_table(save(TABLE_FORMATS[form])), "mass").values.tolist() == MASS


@pytest.mark.parametrize("form", [*TREE_FORMATS, *TABLE_FORMATS])
def test_corrupted_file_is_rejected_or_keeps_numeric_values(save, form):
    """An inserted character may corrupt a name, which is then unmatched. It never changes a number."""
    rng, text, error_count = np.random.default_rng(len(form)), (TREE_FORMATS | TABLE_FORMATS)[form], 0
    for _ in range(120):
        offset = rng.integers(len(text))
        path = save(text[:offset] + rng.choice([*'()[]{}<>;="\0']) + text[offset:])
        try:
            data = load(path, save(TABLE, "t.csv"), "mass") if form in TREE_FORMATS else load(TREE, path, "mass")
        except InputError:
            error_count += 1
            continue
        np.testing.assert_array_equal(data.tree.length, TREE.length)
        np.testing.assert_array_equal(data.values[data.observed], np.array(MASS)[data.observed])
        assert len(data.missing) <= 1
    assert error_count > 5


@pytest.mark.parametrize("form", [format_nexml, format_phyloxml])
def test_xml_round_trips(save, rng, form):
    tree = random_tree(12, rng, "polytomous")
    assert read_tree(save(form(tree))).to_newick() == tree.to_newick()


def test_nexml_edge_without_length_is_rejected(save):
    with pytest.raises(InputError, match="no length"):
        read_tree(save(format_nexml(TREE).replace('length="0.5"', "")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_encodings(tmp_path, encoding):
    name = "größe" if encoding == "windows-1252" else "δ13C"
    (tmp_path / "t.csv").write_bytes(TABLE.replace("mass", name).encode(encoding))
    assert load(TREE, tmp_path / "t.csv").trait == name


@pytest.mark.parametrize("suffix", [".gz", ".zip", ".bz2"])
def test_compressed_file_is_read_intact_or_rejected(tmp_path, rng, suffix):
    tree = write_compressed(tmp_path / f"t[1].nwk{suffix}", DATED.encode())
    assert load(tree, write_compressed(tmp_path / f"t.csv{suffix}", TABLE.encode())).values.tolist() == MASS
    content, results = tree.read_bytes(), set()
    for offset in rng.integers(len(content), size=25):
        tree.write_bytes(content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :])
        try:
            results.add(read_tree(tree).to_newick())
        except InputError:
            results.add("refused")
    assert results - {TREE.to_newick()} == {"refused"}


def test_size_limit_applies_to_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    for suffix in (".gz", ".zip"):
        assert read_tree(write_compressed(tmp_path / f"t{suffix}", DATED.encode().ljust(10_000))).tips == TREE.tips
        with pytest.raises(InputError, match="limit"):
            read_tree(write_compressed(tmp_path / f"t{suffix}", DATED.encode().ljust(10_001)))
    pd.DataFrame({"y": MASS}, TREE.tips).to_excel(tmp_path / "t.xlsx")
    assert (tmp_path / "t.xlsx").stat().st_size < 10_000
    with pytest.raises(InputError, match="limit"):
        read_table(tmp_path / "t.xlsx")


def test_archive_with_multiple_entries_is_rejected(tmp_path):
    with zipfile.ZipFile(write_compressed(tmp_path / "t.zip", DATED.encode()), "a") as archive:
        archive.writestr("better.nwk", DATED)
    with pytest.raises(InputError, match="2 entries"):
        read_tree(tmp_path / "t.zip")


def test_tree_after_nexus_end_is_rejected(save):
    with pytest.raises(InputError, match="out of place"):
        read_trees(save(f"{NEXUS}tree two = {DATED}\n"))


def test_tip_names_with_quotes_parentheses_and_ott_suffixes(save):
    assert Tree.from_newick("(Rosa_'Peace':1,(o'a:1,'o''b':1):1,x'1'y:1);").tips == (
        "Rosa_'Peace'",
        "o'a",
        "o'b",
        "x'1'y",
    )
    nexus = "#NEXUS\nbegin trees; translate 1 Mus_(Nannomys)_x, 2 b; tree t = (1:1,2:1); end;"
    assert Tree.from_newick(nexus).tips == ("Mus_(Nannomys)_x", "b")
    data = load(save(re.sub(r"(?<=us):", "_ott512:", DATED), "t.nwk"), save(TABLE))
    assert data.values.tolist() == MASS and data.respelled["Aus_bus"] == "Aus_bus_ott512"


def test_only_a_negligible_negative_length_is_zero():
    assert Tree.from_newick("((a:5,b:5):-2e-15,c:5);").length.tolist() == [0, 0, 5, 5, 5]
    with pytest.raises(InputError, match="negative"):
        Tree.from_newick("((a:5,b:5):-0.001,c:5);")


def test_unnamed_tree_is_selected_by_number(save):
    path, table = save(DATED + DATED.replace("):2", "):9")), save(TABLE, "t.csv")
    with pytest.raises(InputError, match="number with clade="):
        load(path, table)
    assert load(path, table, clade="2").tree.height == 10
    with pytest.raises(InputError, match="called 2"):
        load(TREE, table, clade="2")


@pytest.mark.parametrize(
    "text",
    [
        UNROOTED,
        UNROOTED.replace("Dus_eus:0.11", "(Dus_eus:1e-6,twin:1e-6):0.11"),
        "[&U]" + DATED.replace("Gus_hus:1.5", "Gus_hus:4"),
    ],
)
def test_unrooted_tree_requires_rooted_option(save, text):
    path, table = save(text), save(TABLE, "t.csv")
    for tree_source in (path, dendropy.Tree.get(path=path, schema="newick")):
        with pytest.raises(InputError, match=r"unrooted.*rooted=True"):
            load(tree_source, table)
        assert "may not be dated" in load(tree_source, table, rooted=True).notes[-1]
    assert read_tree(save(text.removeprefix("[&U]").join(["[&R]", ""]))).num_tips >= 5


def test_root_polytomy_is_accepted_only_in_dated_tree(save, rng):
    def save_with_root_polytomy(tree, length):
        newick = Tree(tree.parent, length, tree.tips).to_newick().removeprefix("[&R]")
        return save(f"{newick[:-2]},outgroup:{length[1:].mean()});")

    tree = random_tree(40, rng)
    length = 60 * tree.length
    length[rng.choice(tree.tip_nodes, 30, replace=False)] *= 0.5
    assert read_tree(save_with_root_polytomy(tree, length.round(2))).is_dated
    with pytest.raises(InputError, match="unrooted"):
        read_tree(save_with_root_polytomy(tree, tree.length * rng.lognormal(0, 0.5, tree.num_nodes)))


def test_a_sampled_ancestor_is_a_tip_at_distance_zero(save):
    table = save(TABLE + "Dus vetus,3\n", "t.csv")
    expected_tree = Tree.from_newick(ANCESTRAL.replace("(Dus_eus:1.5)Dus_vetus", "(Dus_vetus:0,Dus_eus:1.5)"))
    numbered_newick = re.sub(r"\w+_\w+", lambda name: str(expected_tree.tips.index(name[0]) + 1), ANCESTRAL)
    translate = ",".join(f"{key} {tip}" for key, tip in enumerate(expected_tree.tips, 1))
    for text in (ANCESTRAL, f"#NEXUS\nbegin trees; translate {translate}; tree t = {numbered_newick} end;"):
        data = load(save(text), table)
        assert data.tree.to_newick() == expected_tree.to_newick()
        assert (data.values[2], data.left_out, data.ancestors) == (3, (), ("Dus_vetus",))
    ancestral = Tree.from_newick(ANCESTRAL)
    assert load(ancestral, save(TABLE)).tree is ancestral
    assert load([ancestral, expected_tree], save(TABLE)).missing == ("Dus_vetus",)
    painting = ou.Painting.from_clades(ancestral, {"x": ["Dus_eus", "Gus_hus"]}).on(data.tree)
    assert painting.tip_regimes.tolist() == ["other"] * 2 + ["x"] * 4


def test_row_matching_clade_label_is_reported(save):
    data = load(Tree.from_newick(DATED.replace("):2", ")Aus:2")), save(TABLE + "Aus,3\n"))
    assert data.left_out == ("Aus",) and "label of a clade" in data.notes[-1]


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        ([5, -999, 900_000, -9999, 2], {}, [5, np.nan, 900_000, np.nan, 2]),
        (["-170.5", "-999.00", "12", "175", "-999"], {}, [-170.5, np.nan, 12, 175, np.nan]),
        ([-1020, -999, -950, -700, 0], {}, [-1020, -999, -950, -700, 0]),
        ([-1020, -999, -950, -700, 0], {"missing": -999}, [-1020, np.nan, -950, -700, 0]),
        ([-4000, -999, -999, -9999, 0], {"missing": ["-999"]}, [-4000, np.nan, np.nan, -9999, 0]),
        ([5, -999, 3, 4, 2], {"missing": []}, [5, -999, 3, 4, 2]),
        ([5, "n.d.", "-99.0", 4, 2], {"missing": ["N.D.", -99]}, [5, np.nan, np.nan, 4, 2]),
        ([5, "#DIV/0!", "#VALUE!", 4, 2], {}, [5, np.nan, np.nan, 4, 2]),
        (["950", "1,310", "2,200,000", "4", "2"], {}, [950, 1310, 2_200_000, 4, 2]),
        (["950", "1,310", "2,200.5", "4", "2"], {}, [950, 1310, 2200.5, 4, 2]),
        (["950", "1.310", "2.200,5", "4", "2"], {}, [950, 1310, 2200.5, 4, 2]),
        (["950", "1 310", "2,5", "4", "2"], {}, [950, 1310, 2.5, 4, 2]),
        (["950", "1,310", "2,25", "-999,0", "2"], {}, [950, 1.31, 2.25, np.nan, 2]),
        (["950", "1,310", "870", "4", "2"], {"decimal": "."}, [950, 1310, 870, 4, 2]),
        (["950", "1,310", "870", "4", "2"], {"decimal": ","}, [950, 1.31, 870, 4, 2]),
        (["1", "1,2", "2", "4", "2"], {"decimal": ","}, [1, 1.2, 2, 4, 2]),
        ([1.234, 2.345, 3.456, 4.567, 5.678], {}, [1.234, 2.345, 3.456, 4.567, 5.678]),
    ],
    ids=str,
)
def test_missing_codes_and_decimal_separators_are_detected_per_column(save, cells, options, values):
    references = ["3,7", "4", "12,5", "2", "2"]
    for table in (
        save(format_table(cells, refs=references)),
        pd.DataFrame({"y": cells, "refs": references}, TREE.tips),
    ):
        np.testing.assert_array_equal(load(TREE, table, "y", **options).values, values)


@pytest.mark.parametrize(
    ("cells", "delimiter", "cause"),
    [
        (["950", "1,310", "870", "640", "2,200"], ",", "'1,310'.*1310 with decimal=\".\", or 1.31 with"),
        (["950", "1,310", "870", "640", "2,200"], ";", "'1,310'"),
        (["950", "1.310", "870", "640", "2.200"], ";", "'1.310'"),
        (["1,5", "2.5", "3", "4", "5"], "\t", "both '1,5' and '2.5'"),
        (["1", "1,2", "2", "4", "2"], ",", "a number or two states"),
        ([-4000, -999, -999, -950, 0], ",", r"missing=\[-999\]"),
        (["1,5", "2,5", "few", "4", "5"], ";", "needed: 'few' for Dus_eus. "),
    ],
    ids=str,
)
def test_ambiguous_column_is_rejected_only_when_used(save, cells, delimiter, cause):
    data = load(TREE, save(format_table(cells, delimiter, refs=["3,7"] * 5, mass=MASS)), "mass")
    for method in (data.with_trait, data.numeric):
        with pytest.raises(InputError, match=cause):
            method("y")


def test_decimal_comma_applies_to_semicolon_csv_but_not_numeric_cells(save, tmp_path):
    values = [1.234, 2.345, 3.456, 4.567, 5]
    assert load(TREE, save(format_table(values, ";").replace(".", ","))).values.tolist() == values
    pd.DataFrame({"y": values}, TREE.tips).to_excel(tmp_path / "t.xlsx")
    assert load(TREE, tmp_path / "t.xlsx", decimal=",").values.tolist() == values


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "cells", [["1.00", "1.00", "-999.00", "2.00", "2.00"], ["1", "1,2", "-9999", "2", "2"], [*"11", "-999", "2", "1&2"]]
)
def test_missing_codes_and_polymorphisms_are_not_regimes(save, cells, delimiter):
    data = load(TREE, save(format_table(cells, delimiter, mass=MASS)), "mass")
    assert data.paint("y").regimes == ("1", "2")
    assert re.match(r"-9999? was read as a missing value in y;", data.notes[0])


def test_missing_codes_are_detected_in_pandas_columns():
    table = pd.DataFrame({"y": pd.array([1, -999, 3, 4, None]), "z": pd.Categorical([1, -999, 1, 2, 2])}, TREE.tips)
    data = load(TREE, table, "y")
    assert (data.n, data.paint("z").regimes) == (3, ("1", "2"))
    with pytest.raises(InputError, match="code for a missing value"):
        data.with_values(table.y)


def test_duplicate_headers_are_suffixed_with_column_number(save):
    data = load(TREE, save(TABLE_FORMATS["twins"]), "mass")
    with pytest.raises(InputError, match=r"'note \(column 3\)', 'note \(column 4\)'"):
        data.column("Note")
    assert set(data.table[data.column("note (column 4)")]) == {"b"}


@pytest.mark.parametrize(
    "labels", ["charstatelabels 1 'the niche' / wet 'open grass' _;", "statelabels 1 wet 'open grass';"]
)
def test_nexus_states_have_their_names_and_order(save, labels):
    rows = " ".join(f"{tip} {cell}" for tip, cell in zip(TREE.tips, ["a", "(ab)", "b", "c", "?"], strict=True))
    text = f'#NEXUS\nbegin data; dimensions nchar=1; format symbols="a b c"; {labels} matrix {rows}; end;'
    data = load(TREE, [save(TABLE), save(text, "niche.nex")], "mass")
    painting = data.paint("niche", model="ordered")
    assert painting.regimes == ("c", "open grass", "wet")
    assert painting.tip_regimes.tolist()[:4] == ["wet", "wet", "open grass", "c"]
    assert "1 species with several states" in painting.describe()


def test_wide_table_loads_in_both_orientations(tmp_path):
    values = np.random.default_rng(1).normal(size=(5, 8000))
    wide = pd.DataFrame(values, TREE.tips, [f"gene{i}" for i in range(8000)])
    wide.to_csv(tmp_path / "wide.csv")
    wide.T.to_csv(tmp_path / "tall.csv")
    for table in (tmp_path / "wide.csv", tmp_path / "tall.csv", wide, wide.T, wide.T.reset_index()):
        data = load(TREE, table, "gene7999")
        np.testing.assert_array_equal(data.table, values)
        np.testing.assert_array_equal(data.with_trait("GENE17").values, values[:, 17])


def test_column_lookup_is_cached():
    data = load(TREE, pd.DataFrame({"mass": MASS, "other": MASS[::-1]}, TREE.tips), "MASS").with_trait("other")
    object.__setattr__(data, "table", None)
    assert (data.column("mass"), data.column("Other")) == ("mass", "other")


def test_trailing_column_without_header_is_rejected(save):
    with pytest.raises(InputError, match="7 cells, but the header has 6"):
        load(TREE, save(re.sub(r"(\d)\n", r"\1,fine\n", TABLE_FORMATS["across"]).replace(",", "\t")), "mass")


def test_distance_matrix_is_not_transposed():
    table = pd.DataFrame(np.arange(25).reshape(5, 5), TREE.tips, TREE.tips)
    assert load(TREE, table, "Aus_bus").values.tolist() == [0, 5, 10, 15, 20]


def test_error_variances():
    table = pd.DataFrame({"mass": MASS, "v": [0.04, 0.01, 0, 0.25, 1]}, TREE.tips)
    assert load(TREE, table, variance="v").se == pytest.approx([0.2, 0.1, 0, 0.5, 1])
    assert load(TREE, table, variance="v", log=True).se == pytest.approx([0.16, 0.04, 0, 1 / 9, 1 / 7])
    with pytest.raises(InputError, match="twice"):
        load(TREE, table, "mass", se="v", variance="v")
    with pytest.raises(InputError, match="error variance v is missing or negative"):
        load(TREE, table.assign(v=-table.v), variance="v")


def test_collected_files_match_reference_values(shared):
    directory = shared.parent / "files"
    if not directory.is_dir():
        pytest.skip("the collected files are not beside the repository")
    cases = [
        case for case in json.loads((directory / "cases.json").read_text()) if "names" not in case
    ]  # skip fitting cases
    for case in cases:
        files = (
            directory / case["folder"] / case["tree"],
            [directory / case["folder"] / name for name in case["traits"]],
        )
        options = {"rooted": True} if "refusal" in case else {"decimal": "."} if "or_refusal" in case else {}
        if options:
            with pytest.raises(InputError, match=case.get("refusal") or case["or_refusal"]):
                load(*files, case["trait"])
        data = load(*files, case["trait"], **options)
        if "bm_loglik" in case:
            assert data.n == case["species"], case
            assert ou.fit_ml(data, ou.BM()).loglik == pytest.approx(case["bm_loglik"], abs=1e-5), case
        if "regimes" in case:
            assert list(data.paint(case["column"]).regimes) == case["regimes"], case
        if "tip_regimes" in case:
            (painting,) = data.align(ou.read_painting(files[0]))
            assert painting.tip_regimes.to_dict() == case["tip_regimes"]
    assert len(cases) >= 24
