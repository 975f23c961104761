"""Interoperability with R: ape and phytools read exported files, and files written by phytools are read back."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ou_pymc.phylo import Painting, Tree, read_painting, read_paintings, read_tree

PLAIN = ("Anolis sagrei", "Anolis_sagrei", "Polygonia c-album", "Ñandú", "12")
PUNCTUATED = ("Anolis sagrei", "Mus (Nannomys) sp.", "p:q", "x=1", "b")
TREE = Tree.from_newick("(((a:1,b:0)wet:1.5,c:2)wet:1e-7,(d:0.5)'open grass':2,e:3.25)wet;")
ANNOTATIONS = {"p": np.arange(TREE.num_nodes) / 7, "note": ['it\'s; [odd], "this"'] * TREE.num_nodes}
SCRIPT = """
suppressMessages(library(phytools))
dump <- function(tree, file) {
    tips <- seq_along(tree$tip.label)
    table <- data.frame(name = tree$tip.label, depth = node.depth.edgelength(tree)[tips])
    if (is.null(tree$maps)) table$parent <- tree$node.label[tree$edge[match(tips, tree$edge[, 2]), 1] - length(tips)]
    else {
        table$regime <- getStates(tree, "tips")
        table$open <- tree$mapped.edge[match(tips, tree$edge[, 2]), "open grass"]
    }
    write.csv(table, paste0(file, ".csv"), row.names = FALSE, fileEncoding = "UTF-8")
}
for (file in Sys.glob("tree*.nwk")) dump(read.tree(file), file)
for (file in Sys.glob("tree*.nex")) dump(read.nexus(file), file)
for (file in Sys.glob("map*.nwk")) dump(read.simmap(file, format = "phylip"), file)
for (file in Sys.glob("map*.nex")) dump(read.simmap(file), file)
map <- read.simmap("map0.nex")
write.simmap(c(map, map), "back.nex", format = "nexus")
"""


def build_painting(tree):
    painting = Painting.from_clades(tree, {"open grass": [tree.tips[0], tree.tips[1]]}, "it's, wet")
    regimes = np.array(painting.regimes, dtype=object)[painting.node_regime]
    regimes[-1] = "open grass"
    return painting.ending_in(regimes, 0.2)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    if subprocess.run(["Rscript", "-e", "library(phytools)"], capture_output=True).returncode:
        pytest.skip("phytools is not installed")
    output_directory = tmp_path_factory.mktemp("r")
    for index, names in enumerate([PLAIN, PUNCTUATED]):
        for suffix in (".nwk", ".nex"):
            replace(TREE, tips=names).write(output_directory / f"tree{index}{suffix}", ANNOTATIONS)
            build_painting(replace(TREE, tips=names)).write(output_directory / f"map{index}{suffix}")
    (output_directory / "read.R").write_text(SCRIPT)
    process = subprocess.run(["Rscript", "read.R"], cwd=output_directory, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return output_directory


UNDERSCORED = ["Anolis_sagrei_", "Anolis_sagrei", "Polygonia_c-album", "Ñandú", "12"]
UNPUNCTUATED = ["Anolis_sagrei", "Mus__Nannomys__sp.", "p_q", "x_1", "b"]


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("tree0.nex", PLAIN),
        ("tree1.nex", PUNCTUATED),
        ("tree0.nwk", UNDERSCORED),
        ("tree1.nwk", [f"'{name}'" for name in PUNCTUATED[:4]] + ["b"]),  # ape keeps the quotes
    ],
)
def test_ape_reads_exported_trees(output_directory, file, names):
    table = pd.read_csv(output_directory / f"{file}.csv", dtype={"name": str})
    assert table.name.tolist() == list(names)
    np.testing.assert_allclose(table.depth, TREE.depth[TREE.tip_nodes], rtol=1e-12)
    assert table.parent.tolist()[:3] == ["wet"] * 3


@pytest.mark.parametrize("suffix", [".nwk", ".nex"])
@pytest.mark.parametrize(("stem", "names"), [("map0", UNDERSCORED), ("map1", UNPUNCTUATED)])
def test_phytools_reads_exported_paintings(output_directory, stem, names, suffix):
    table = pd.read_csv(output_directory / f"{stem}{suffix}.csv", dtype={"name": str})
    assert table.name.tolist() == names
    np.testing.assert_allclose(table.depth, TREE.depth[TREE.tip_nodes], rtol=1e-12)
    assert table.regime.tolist() == ["open grass"] * 2 + ["it_s_ wet"] * 2 + ["open grass"]
    np.testing.assert_allclose(table.open, [1, 0, 0, 0, 0.65])


def test_paintings_round_trip_through_phytools(output_directory):
    paintings, expected = read_paintings(output_directory / "back.nex"), build_painting(TREE)
    assert len(paintings) == 2
    np.testing.assert_array_equal(paintings[1].segment_regime, expected.segment_regime)
    np.testing.assert_allclose(paintings[1].segment_length, expected.segment_length, atol=1e-7)


@pytest.mark.parametrize("names", [PLAIN, PUNCTUATED])
@pytest.mark.parametrize("name", ["file.nwk", "file.nex"])
def test_sanitized_names_round_trip(tmp_path, names, name):
    tree = replace(TREE, tips=names)
    tree.write(tmp_path / name, ANNOTATIONS)
    assert read_tree(tmp_path / name).to_newick() == tree.to_newick()
    build_painting(tree).write(tmp_path / name)
    assert read_painting(tmp_path / name).tip_regimes.to_dict() == build_painting(tree).tip_regimes.to_dict()
