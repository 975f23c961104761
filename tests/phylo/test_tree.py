import pickle
from itertools import combinations

import dendropy
import numpy as np
import pytest

from ou_pymc.errors import InputError
from ou_pymc.phylo import Tree, as_tree, newick, random_tree, read_painting, read_tree, read_trees

NEWICK = "((a:1.0,b:2.0):0.5,c:3.0);"


def get_lineage(tree, node):
    return [node, *get_lineage(tree, tree.parent[node])] if node >= 0 else []


def compute_distances(tree, names):
    paths = {tip: set(get_lineage(tree, node)) for tip, node in zip(tree.tips, tree.tip_nodes, strict=True)}
    return [tree.length[list(paths[a] ^ paths[b])].sum() for a, b in combinations(names, 2)]


def parse_with_dendropy(text, schema="newick"):
    options = {"preserve_underscores": True, "case_sensitive_taxon_labels": True}
    taxa = dendropy.TaxonNamespace(is_case_sensitive=True)
    return as_tree(dendropy.Tree.get(data=text, schema=schema, taxon_namespace=taxa, **options), rooted=True)


def assert_trees_equal(tree, other):
    assert tree.tips == other.tips
    np.testing.assert_array_equal(tree.parent, other.parent)
    np.testing.assert_array_equal(tree.length, other.length)


def test_derived_arrays_match_their_definitions(awkward, rng):
    tree = awkward
    paths = {tip: get_lineage(tree, node) for tip, node in zip(tree.tips, tree.tip_nodes, strict=True)}
    for node in range(tree.num_nodes):
        assert tree.depth[node] == pytest.approx(tree.length[get_lineage(tree, node)].sum())
        assert tree.clade(node) == tuple(tip for tip in tree.tips if node in paths[tip])
    assert tree.tip_rank.tolist() == [sorted(tree.tips).index(tip) for tip in tree.tips]
    a, b = rng.choice(tree.tips, 2)
    assert tree.mrca([a, b]) == max(set(paths[a]) & set(paths[b]))


def test_canonical_order_ignores_the_order_of_children(awkward, shuffled):
    shuffled_tree, original_nodes = shuffled(awkward)
    np.testing.assert_array_equal(original_nodes[shuffled_tree.canonical_order], awkward.canonical_order)


def test_subtree_preserves_distances(awkward, rng):
    names = rng.choice(awkward.tips, 4, replace=False).tolist()
    subtree = awkward.subtree(names)
    assert sorted(subtree.tips) == sorted(names)
    assert 1 not in np.bincount(subtree.parent[1:])
    assert compute_distances(subtree, names) == pytest.approx(compute_distances(awkward, names))


@pytest.mark.parametrize(("name", "schema"), [("tree.nwk", "newick"), ("tree.nex", "nexus")])
def test_tree_round_trips_and_matches_dendropy(awkward, tmp_path, name, schema):
    path = tmp_path / name
    awkward.write(path, {"depth": awkward.depth, "note": ['a], "b'] * awkward.num_nodes})
    assert_trees_equal(read_tree(path), awkward)
    assert_trees_equal(parse_with_dendropy(path.read_text("utf-8"), schema), awkward)
    assert_trees_equal(pickle.loads(pickle.dumps(awkward)), awkward)


def test_annotations_are_written_for_figtree():
    tree = Tree.from_newick("(a:1,b:2);")
    annotations = {"p": np.array([0.5, np.nan, 1]), "range": [(1, 2), None, None], "regime": ["x", "y", "x"]}
    expected = '(a[&regime="y"]:1.0,b[&p=1.0,regime="x"]:2.0)[&p=0.5,range={1,2},regime="x"];'
    assert tree.to_newick(annotations) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff((a:1,\r\n b : 2e0)95:.5,'c':3)root:7;;\r\n",
        "[a [nested] comment; isn't it]((a:1,b[x[y],(]:2):0.5,c:3);",
        "((a:{x,1},b:{x,1.5:x,0.5}):{x,0.5},c:{x,3});",
        "Iteration\tPosterior\tpsi\n0\t-1.5\t((a[&index=1]:1,b[&index=2]:2):0.5,c:3)[&index=5]:0;\n",
        # BEAST
        "#NEXUS\nBegin trees;\nTranslate\n1 a,\n2 'b',\n3 c\n;\ntree STATE_0 [&lnP=-1,posterior=-2] = "
        "[&R] ((1:[&rate=1]1,2[&hpd={1,2}]:2):0.5,3:3);\nEnd;",
        # MrBayes
        "#NEXUS\n[ID: 1]\nbegin trees;\n translate\n 1 c,\n 2 b,\n 3 a;\n tree gen.0 [&B Igr] = "
        "[&R] [&clockrate=1] ((3:1.0e+00[&B Igr 1],2:2):5e-01,1:3);\nend;",
        "#nexus\nbegin taxa; taxlabels c b a; end; begin trees; tree * t = ((3:1,2:2):0.5,c:3); endblock;",
    ],
)
def test_read_tree_parses_dialects(save, text):
    assert read_tree(save(text)).to_newick() == NEWICK


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a:1,b:-2):1,c:3);", "branch to b has a negative length"),
        ("((a:1,b:2),c:3);", "ancestor of a and b has no length"),
        ("((a:1,b:nan):1,c:3);", "b has a length that is not finite"),
        ("((a:1,b:1e999):1,c:3);", "not finite"),
        ("((a:1,b:2x):1,c:3);", "'2x' above b"),
        ("((a,b),c);", "no branch lengths"),
        ("(a:0,b:0);", "all zero"),
        ("(a:1,a:1);", "more than one tip is called a"),
        ("(a:1,,b:1);", "no name"),
        ("[&U]" + NEWICK, "unrooted"),
        ("#NEXUS\nbegin trees; utree t = " + NEWICK + " end;", "unrooted"),
        (NEWICK * 2, "2 trees.*read_trees"),
        (NEWICK[:-2], "cut short"),
        (NEWICK[1:], "brackets"),
        ("('d'Orbigny:1,b:1);", "cannot read"),
        ("('d Orbigny:1,b:1);", "no partner"),
        ("#NEXUS\nbegin trees; translate 1 a, 2 b; tree t = (1:1,3:1); end;", "'3' is not in"),
        ("#NEXUS\nbegin trees; tree t = " + NEWICK[:-3], "unfinished last line"),
        ("", "empty"),
        ("\n", "no tree"),
    ],
)
def test_invalid_tree_error_names_file_and_cause(save, text, message):
    with pytest.raises(InputError, match=f"file.txt.*{message}"):
        read_tree(save(text))


def test_missing_or_binary_file_raises(tmp_path):
    with pytest.raises(InputError, match="no file"):
        read_tree(tmp_path / "tree")
    (tmp_path / "tree").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match="tree: "):
        read_tree(tmp_path / "tree")


def test_tip_count_above_limit_raises(monkeypatch):
    monkeypatch.setattr(newick, "MAX_TIPS", 2)
    assert Tree.from_newick("(a:{x,1},b:{x,1});").num_tips == 2
    with pytest.raises(InputError, match="limit of 2 tips"):
        Tree.from_newick(NEWICK)


@pytest.mark.parametrize("name", ["file.nwk", "file.nex"])
def test_truncated_files_are_rejected(history, save, rng, name):
    history.write(path := save("", name))
    text = path.read_text("utf-8").removesuffix("end;\n").rstrip()
    if name == "file.nwk":  # Newick is complete without its semicolon
        text = text.removesuffix(";")
    for stop in [*rng.integers(len(text), size=30), *range(len(text) - 8, len(text))]:
        with pytest.raises(InputError):
            read_painting(save(text[:stop]))


def test_corrupted_newick_is_rejected_or_matches_dendropy(rng):
    text, rejected_count = random_tree(6, rng, "polytomous").to_newick(), 0
    for _ in range(150):
        index = rng.integers(len(text))
        corrupted = text[:index] + rng.choice([*"(),:;[]{}'e-1", ""]) + text[index + rng.integers(3) :]
        try:
            tree = Tree.from_newick(corrupted)
        except InputError:
            rejected_count += 1
        else:
            assert_trees_equal(tree, parse_with_dendropy(corrupted.removesuffix(";") + ";"))
    assert 0 < rejected_count < 150


def test_corrupted_nexus_raises_only_input_errors(history, save, rng):
    history.write(path := save("", "file.nex"))
    text = path.read_text("utf-8")
    for _ in range(60):
        index = rng.integers(len(text))
        corrupted = text[:index] + rng.choice([*"(),:;[]{}'\"\n\0=", ""]) + text[index + rng.integers(2) :]
        try:
            painting = read_painting(save(corrupted))
        except InputError:
            continue
        assert painting.tree.tips == history.tree.tips
        np.testing.assert_array_equal(painting.tree.parent, history.tree.parent)


def test_deep_caterpillar_tree_round_trips(tmp_path):
    tree = random_tree(20_000, shape="ladder")
    tree.write(tmp_path / "ladder.nex")
    assert_trees_equal(read_tree(tmp_path / "ladder.nex"), tree)
    assert tree.mrca(["t19999", "t20000"]) == tree.num_nodes - 3


@pytest.mark.parametrize("shape", ["yule", "balanced", "ladder", "polytomous"])
def test_random_trees_are_ultrametric(shape):
    tree = random_tree(64, 1, shape)
    assert tree.depth[tree.tip_nodes] == pytest.approx(np.ones(64))
    assert (tree.num_nodes < 127) == (shape == "polytomous")
    assert_trees_equal(Tree.from_newick(tree.to_newick()), random_tree(64, 1, shape))


def test_yule_trees_have_a_third_as_many_cherries_as_tips():
    tree = random_tree(9000, 1)
    assert (np.diff(tree.tip_range) == 2).sum() == pytest.approx(3000, abs=80)


@pytest.mark.parametrize(
    "path", ["haemulidae/haemulidae.nex", "primates/primates_tree.nex", "anoles100/posterior_trees.nex"]
)
def test_published_trees_agree_with_dendropy(shared, path):
    assert_trees_equal(read_trees(shared / path)[0], parse_with_dendropy((shared / path).read_text(), "nexus"))
