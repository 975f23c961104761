"""File names, encodings, species names and table layouts that other programs produce."""

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

NEWICK = "((Aus_bus:1,Aus_cus:1):2,(Dus_eus:2,Dus_fus:2):1);"
TREE = ou.Tree.from_newick(NEWICK)
MASS = [1.5, 2.25, 4.5, 3.75]
TABLE = pd.DataFrame({"mass": MASS}, pd.Index(TREE.tips, name="species"))


def format_rows(header, template, names=TREE.tips):
    rows = (template.format(name=name, mass=mass, i=i) for i, (name, mass) in enumerate(zip(names, MASS, strict=True)))
    return "\n".join([header, *rows])


@pytest.mark.parametrize("prefix", ["file:", "local:", "run::"])
def test_relative_path_is_not_parsed_as_url(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    TREE.write(f"{prefix}tree.nwk")
    TABLE.to_csv(tmp_path / f"{prefix}table.csv")
    TABLE.to_excel(tmp_path / f"{prefix}table.xlsx")
    for suffix in ("csv", "xlsx"):
        assert ou.load(f"{prefix}tree.nwk", f"{prefix}table.{suffix}").values.tolist() == MASS


def test_relative_path_of_saved_fit_is_not_parsed_as_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ou.fit(ou.load(TREE, TABLE), ou.BM(), seed=1, draws=20, tune=20, progress=False).save("run::1.nc")
    assert ou.open_fit("run::1.nc").data.values.tolist() == MASS


def test_mac_roman_is_decoded_without_logging(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(format_rows("species,mass,site", "{name},{mass},Sète"), "mac-roman")
    assert set(ou.load(TREE, tmp_path / "t.csv", "mass").table["site"]) == {"Sète"}
    assert caplog.records == []


@pytest.mark.parametrize("ending", ["", "\n", ":0.0\n", "root", " [comment]"])
def test_final_semicolon_is_optional(save, ending):
    assert ou.read_tree(save("[&R] " + NEWICK[:-1] + ending)).same_as(TREE)
    assert len(ou.read_trees(save(NEWICK + "\n" + NEWICK[:-1] + ending))) == 2


def test_every_truncated_newick_is_rejected(save):
    for length in range(1, len(NEWICK) - 1):
        with pytest.raises(ou.InputError, match="cut short"):
            ou.read_tree(save(NEWICK[:length]))


@pytest.mark.parametrize("labels", ["\nAus bus\nAus cus (x)\nDus cf. eus\n", "'Aus bus' 'Aus cus (x)' 'Dus cf. eus'"])
def test_nexus_tips_match_taxon_labels_with_spaces(labels):
    tree = ou.Tree.from_newick(
        f"#NEXUS\nBEGIN TAXA; DIMENSIONS NTAX = 3; TAXLABELS {labels}; END;\n"
        "BEGIN TREES; TREE * UNTITLED = [&R] ((Dus_cf._eus:1,Aus_cus_-x:1):1,Aus_bus:2); END;"
    )
    assert tree.tips == ("Dus cf. eus", "Aus cus (x)", "Aus bus")


def test_family_and_order_suffix_is_ignored():
    suffixed = [f"{tip}_{tip[:3].upper()}IDAE_PRIMATES" for tip in TREE.tips]
    tree = ou.Tree(TREE.parent, TREE.length, suffixed)
    for table in (TABLE[::-1], TABLE.T, TABLE.reset_index(names="name").assign(genus="Aus").iloc[:, ::-1]):
        assert ou.load(tree, table, "mass").values.tolist() == MASS
    assert ou.load(tree, TABLE).drop("Aus bus").dropped == (suffixed[0],)
    assert ou.load(TREE, TABLE.set_axis(suffixed)).values.tolist() == MASS


def test_other_suffix_is_suggested_but_not_matched():
    tree = ou.Tree(TREE.parent, TREE.length, [f"{tip}_MVZ_Herp_123456" for tip in TREE.tips])
    with pytest.raises(ou.InputError, match="Is 'Aus_bus' the tree's Aus_bus_MVZ_Herp_123456"):
        ou.load(tree, TABLE)


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("mass", "{name},{mass}"),
        ("mass,diet", "{name},{mass},leaf"),
        ("count,mass", "{name},{i},{mass}"),
        ("species,mass", "1{i},{name},{mass}"),
    ],
)
def test_unquoted_csv_with_r_row_names(save, header, template):
    assert ou.load(TREE, save(format_rows(header, template)), "mass").values.tolist() == MASS


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("name,mass", "{name},{i},25"),
        ("name,mass", "{name},1,20{i}.5"),
        ("name,mass,length,author", "{name},{mass},{i}.5,Smith, 1900"),
        ("species,mass", "{name},{mass},{i}.5"),
        ("species\tmass", "{name}\t{mass}\t{i}.5"),
    ],
)
def test_extra_cell_with_another_explanation_is_rejected(save, header, template):
    with pytest.raises(ou.InputError, match="cells, but the header has"):
        ou.load(TREE, save(format_rows(header, template)), "mass")


@pytest.mark.parametrize("identifiers", [["g1", "g2", "g3"], [7157, 672, 1956]])
@pytest.mark.parametrize("from_file", [False, True])
def test_traits_are_named_by_the_distinct_column(save, identifiers, from_file):
    table = pd.DataFrame({"biotype": ["coding", "lncRNA", "coding"], "gene": identifiers})
    table[list(TREE.tips)] = np.outer([1, 2, 3], MASS)
    data = ou.load(TREE, save(table.to_csv(index=False)) if from_file else table, str(identifiers[1]))
    assert (data.values / 2).tolist() == MASS


def test_tuple_selects_a_multiindex_column():
    table = pd.concat([TABLE - 0.5, TABLE + 0.5]).groupby("species").agg({"mass": ["mean", "sem", "max"]})
    mean, sem = ("mass", "mean"), ("mass", "sem")
    for source, trait, se in [(table, mean, sem), (table.reset_index(), mean, {mean: sem}), (table, "mass_mean", sem)]:
        data = ou.load(TREE, source, trait, se=se)
        assert (data.trait, data.values.tolist(), data.se.tolist()) == ("mass_mean", MASS, [0.5] * 4)
    assert ou.load(TREE, table, [mean, ("mass", "max")]).traits == ("mass_mean", "mass_max")


@pytest.mark.parametrize("suffixes", [("_1", "_2"), ("", ".1"), ("_rep1", "_rep2"), ("-R1", "-R2"), (" 01", " 02")])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("from_file", [False, True])
def test_numbered_samples_are_replicates(save, suffixes, transposed, from_file):
    table = pd.concat([(TABLE - 0.5).add_suffix(suffixes[0], axis=0), (TABLE + 0.5).add_suffix(suffixes[1], axis=0)])
    table = table.T if transposed else table
    data = ou.load(TREE, save(table.to_csv()) if from_file else table, "mass", replicates=True)
    assert (data.values.tolist(), data.counts.tolist(), data.within_ss.tolist()) == (MASS, [2] * 4, [0.5] * 4)


def test_numbered_samples_require_replicates():
    with pytest.raises(ou.InputError, match="replicates=True"):
        ou.load(TREE, TABLE.add_suffix("_1", axis=0).T, "mass")


def test_numbered_species_are_not_pooled_with_repeated_names():
    table = pd.concat([TABLE - 0.5, TABLE + 0.5, TABLE.add_suffix("_2", axis=0) + 9])
    data = ou.load(TREE, table, "mass", replicates=True)
    assert (data.values.tolist(), len(data.left_out)) == (MASS, 4)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("columns", [["mass", "diet"], ["diet"]])
def test_first_row_under_r_header_may_be_absent_from_the_tree(save, delimiter, columns):
    table = pd.DataFrame({"mass": [9.5, *MASS], "diet": ["leaf", "seed"] * 2 + ["leaf"]}, ["Zus_zus", *TREE.tips])
    path = save(table[columns].to_csv(sep=delimiter, index_label=False))
    data = ou.load(TREE, [path, TABLE.add_prefix("body_")], "body_mass")
    pd.testing.assert_frame_equal(data.table[columns], table[columns][1:], check_names=False)
    assert data.left_out == ("Zus_zus",)
