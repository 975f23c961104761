from dataclasses import replace

import numpy as np
import pytest

from ou_pymc.errors import InputError
from ou_pymc.phylo import Painting, Tree, read_painting, read_paintings, read_tree

TREE = Tree.from_newick("(((a:1,b:1):1,c:2):1,(d:2,e:2):1);")


def get_segments(painting, node):
    segments = range(*painting.offsets[node : node + 2])
    return [(painting.regimes[painting.segment_regime[i]], painting.segment_length[i]) for i in segments]


def format_node_regimes(painting):
    return "".join(painting.regimes[regime] for regime in painting.node_regime)


def compute_time_in_regimes(painting, tip, ancestor=0):
    node, time_by_regime = painting.tree.tip_nodes[painting.tree.tips.index(tip)], {}
    while node > ancestor:
        for regime, length in get_segments(painting, node):
            time_by_regime[regime] = time_by_regime.get(regime, 0) + length
        node = painting.tree.parent[node]
    return {regime: total for regime, total in time_by_regime.items() if total}


@pytest.mark.parametrize("name", ["history.simmap", "history.nex"])
def test_painting_round_trips(history, tmp_path, name):
    history.write(tmp_path / name)
    reloaded = read_painting(tmp_path / name)
    assert (reloaded.regimes, reloaded.tree.tips) == (history.regimes, history.tree.tips)
    for attribute in ["offsets", "segment_regime", "segment_length"]:
        np.testing.assert_array_equal(getattr(reloaded, attribute), getattr(history, attribute))


def test_on_maps_to_reordered_and_rescaled_tree(history, shuffled):
    tree, original_nodes = shuffled(history.tree, scale=40)
    mapped = history.on(tree)
    assert mapped.tree is tree and history.on(history.tree) is history
    for node in range(tree.num_nodes):
        expected = [
            (regime, pytest.approx(40 * length)) for regime, length in get_segments(history, original_nodes[node])
        ]
        assert get_segments(mapped, node) == expected


def test_subtree_preserves_lineage_histories(history, rng):
    names = rng.choice(history.tree.tips, 3, replace=False).tolist()
    subtree, root = history.subtree(names), history.tree.mrca(names)
    assert get_segments(subtree, 0) == [(get_segments(history, root)[-1][0], 0)]
    for name in names:
        assert compute_time_in_regimes(subtree, name) == pytest.approx(compute_time_in_regimes(history, name, root))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(((a:1,c:1):1,b:2):1,(d:2,e:2):1);", "same clades"),
        ("((a:1,b:1,c:2):1,(d:2,e:2):1);", "same clades"),
        ("(((a:1,b:1):1,c:2):1,(d:2,e:2.01):1);", "not proportional.*branch to e"),
        ("(((a:1,b:1):1,c:2):1,(d:2,f:2):1);", "lacks f"),
        ("(((a:1,b:1):1,c:2):1,d:3);", "has e.*subtree"),
    ],
)
def test_on_rejects_incompatible_tree(text, message):
    with pytest.raises(InputError, match=message):
        Painting.from_clades(TREE, {"x": ["a"]}).on(Tree.from_newick(text))


def test_from_clades_paints_stems_and_crowns():
    assert format_node_regimes(Painting.from_clades(TREE, {"y": "b", "x": ["a", "c"]}, "o")) == "oxxxyxooo"
    assert format_node_regimes(Painting.from_clades(TREE, {"x": [["a", "b"], ["d", "e"]]}, "o", False)) == "oooxxooxx"
    with pytest.raises(InputError, match="same clade"):
        Painting.from_clades(TREE, {"x": ["a", "c"], "y": ["b", "c"]})
    with pytest.raises(InputError, match="'z'"):
        Painting.from_clades(TREE, {"x": ["a", "z"]})


def test_simmap_is_read_tip_first_and_relabel_merges_segments(save):
    painting = read_painting(save("((a:{2,0.25:1,0.25:0,0.5},b:{0,1}):{0,1},c:{0,2});"))
    assert get_segments(painting, 2) == [("0", 0.5), ("1", 0.25), ("2", 0.25)]
    assert (painting.root, painting.num_changes, painting.tip_regimes["a"]) == ("0", 2, "2")
    assert "0 at the root, and 2 changes" in repr(painting)
    merged = replace(painting, chosen_from_data=True, uncertainty="Shaky.").relabel({1: "up", "2": "up"})
    assert get_segments(merged, 2) == [("0", 0.5), ("up", 0.5)]
    assert (merged.num_changes, merged.chosen_from_data) == (1, True)
    assert "file.txt" in merged.describe() and "Shaky." in merged.describe()
    with pytest.raises(InputError, match="no regime called '3'"):
        painting.relabel({3: "up"})


@pytest.mark.parametrize(
    "trees",
    [
        "BEGIN SMPTREES; TRANSLATE 1 a, 2 b; TREE * UNTITLED = [&R] (1:{y,0.25:x,0.75},2:{x,1}); END;",
        "BEGIN TREES; TREE * UNTITLED = [&R] (a:[&map={y,0.25,x}]1,b:[&map={x}]1); END;",
    ],
)
def test_both_simmap_versions_are_read_from_nexus(save, trees):
    assert read_painting(save(f"#NEXUS\n{trees}")).to_simmap() == "(a:{y,0.25:x,0.75},b:{x,1.0});"


def test_reversed_simmap_requires_root_first(save):
    path = save("((a:{x,0.5:y,0.5},b:{x,1}):{x,1},c:{x,2});")
    with pytest.raises(InputError, match="root_first=True"):
        read_painting(path)
    assert read_painting(path, root_first=True).tip_regimes["a"] == "y"


def test_regimes_are_read_from_comments_and_labels(save):
    commented = '((a[&regime=y]:1,b:1[&h={1,2},regime="x"])[&&NHX:regime=x]:1,c[&regime=z]:2)[&regime=z];'
    paintings = read_paintings(save(commented + "((a:1,b:1)x:1,c:2)z;"))
    assert [format_node_regimes(painting) for painting in paintings] == ["zxyxz", "zxxxz"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(a:1,b:1);", "no regimes"),
        ("(a[&regime=x]:1,b:1)[&regime=x];", "b has no"),
        ("(a:{x,1},b:1);", "b has no SIMMAP"),
        ("(a:[&map={x,2,y}]1,b:[&map={y}]1);", "does not fit"),
        ("(a:{x,1},b:{y,1});", "different regimes"),
        ("(a:{x,2:y,-1},b:{y,1});", "zero or more"),
        ("(a:{Wet,1:wet,1},b:{wet,1});", "differ only in case"),
        ("((((((a:1,b:1)91:1,c:1)92:1,d:1)93:1,e:1)94:1,f:1)95:1,g:1)96;", "support values"),
    ],
)
def test_invalid_painting_error_names_cause(save, text, message):
    with pytest.raises(InputError, match=message):
        read_painting(save(text))


def test_published_history_is_rescaled(shared):
    tree = read_tree(shared / "artiodactyla/artiodactyla.tree")
    painting = read_painting(shared / "artiodactyla/artiodactyla_character_history.tree").on(tree)
    assert np.bincount(painting.segment_node, painting.segment_length) == pytest.approx(tree.length)
    assert compute_time_in_regimes(painting, "Hyemoschus_aquaticus")["0"] == pytest.approx(0.868 * 44.79646515)
