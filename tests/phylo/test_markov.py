from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad
from scipy.linalg import expm

from ou_pymc.errors import InputError
from ou_pymc.phylo import Tree, load, random_tree
from ou_pymc.phylo.markov import MarkovModel
from ou_pymc.phylo.states import States

SMALL_TREE = Tree.from_newick("((a:0.2,b:0.3,c:0.1):0.5,((d:0.3,e:0.6):0.1):0.3);")


def build_dataset(tree, states):
    first_tree = tree[0] if isinstance(tree, list) else tree
    table = pd.DataFrame({"y": np.arange(first_tree.num_tips), "s": states}, sorted(first_tree.tips))
    return load(tree, table, "y")


def build_small_model(rng):
    states = States.from_column(pd.Series(["0", "1&2", None, "2", "0"], SMALL_TREE.tips, name="s"), SMALL_TREE.tips)
    rates = rng.exponential(size=(3, 3)) * (1 - np.eye(3))
    return replace(MarkovModel.fit(SMALL_TREE, states, "equal"), rates=rates)


def build_generator_matrix(model):
    return model.rates - np.diag(model.rates.sum(axis=1))


def enumerate_node_states(model):
    """Return every assignment of states to nodes, and its joint probability with the tip states."""
    states = np.array(list(product(range(3), repeat=SMALL_TREE.num_nodes)))
    weight = model.states.allowed[np.arange(5), states[:, SMALL_TREE.tip_nodes]].all(axis=1) / 3
    for node in range(1, SMALL_TREE.num_nodes):
        weight *= expm(build_generator_matrix(model) * SMALL_TREE.length[node])[
            states[:, SMALL_TREE.parent[node]], states[:, node]
        ]
    return states, weight


def test_pruning_matches_enumeration(rng):
    model = build_small_model(rng)
    states, weight = enumerate_node_states(model)
    assert model.loglik() == pytest.approx(np.log(weight.sum()))
    marginals = [np.bincount(column, weight, 3) / weight.sum() for column in states.T]
    np.testing.assert_allclose(model.compute_marginals(), marginals, atol=1e-12)
    painting = model.painting
    assert [int(painting.regimes[i]) for i in painting.node_regime] == states[weight.argmax()].tolist()


def test_draws_have_the_exact_node_states_times_and_changes():
    rng = np.random.default_rng(1)
    model = build_small_model(rng)
    states, weight = enumerate_node_states(model)
    q, expected_times, expected_changes = build_generator_matrix(model), np.zeros(3), 0.0

    def integrate_transition(start, end, length, endpoint_probabilities):
        """Integrate over the branch the probability of state `start` just before time t and `end` just after."""
        bridge = endpoint_probabilities / expm(q * length)
        return quad(lambda t: expm(q * t)[:, start] @ bridge @ expm(q * (length - t))[end], 0, length)[0]

    for node in range(1, SMALL_TREE.num_nodes):
        pairs = 3 * states[:, SMALL_TREE.parent[node]] + states[:, node]
        endpoint_probabilities = np.bincount(pairs, weight, 9).reshape(3, 3) / weight.sum()
        integrals = np.array(
            [
                [integrate_transition(i, j, SMALL_TREE.length[node], endpoint_probabilities) for j in range(3)]
                for i in range(3)
            ]
        )
        expected_times, expected_changes = (
            expected_times + np.diag(integrals),
            expected_changes + (integrals * model.rates).sum(),
        )
    paintings = model.draw(8000, rng)
    codes = [np.array(painting.regimes, int) for painting in paintings]
    nodes = np.array([code[p.node_regime] for code, p in zip(codes, paintings, strict=True)])
    dwell_times = [np.bincount(c[p.segment_regime], p.segment_length, 3) for c, p in zip(codes, paintings, strict=True)]
    np.testing.assert_allclose((nodes[..., None] == np.arange(3)).mean(axis=0), model.compute_marginals(), atol=0.02)
    np.testing.assert_allclose(np.mean(dwell_times, axis=0), expected_times, atol=0.02)
    assert np.mean([painting.num_changes for painting in paintings]) == pytest.approx(expected_changes, abs=0.1)


def test_painting_is_invariant_to_child_order_and_time_unit(awkward, shuffled, rng):
    states = ["x", "y", *rng.choice(["x", "y", "z", "?", "x&y"], awkward.num_tips - 2)]
    tree, original_indices = shuffled(awkward, scale=1000)
    first, second = build_dataset(awkward, states), build_dataset(tree, states)
    for paint in [lambda data: data.paint("s"), lambda data: data.draw_paintings("s", 2, seed=1)[1]]:
        expected, actual = paint(first), paint(second)
        assert (expected.regimes, expected.num_changes) == (actual.regimes, actual.num_changes)
        np.testing.assert_array_equal(expected.node_regime[original_indices], actual.node_regime)
        assert np.bincount(actual.segment_node, actual.segment_length) == pytest.approx(tree.length)


@pytest.mark.parametrize("model", ["equal", "ordered", "free"])
def test_fitted_rates_are_a_maximum(model):
    tree = random_tree(60, 2)
    column = pd.Series(np.arange(60) // 7 % 3, tree.tips, name="s")
    fitted = MarkovModel.fit(tree, States.from_column(column, tree.tips), model)
    perturbations = np.exp(np.random.default_rng(0).normal(0, 0.1, (20, 3, 3) if model == "free" else 20))
    assert all(
        replace(fitted, rates=fitted.rates * factor).loglik() < fitted.loglik() + 1e-4 for factor in perturbations
    )


def test_ordered_model_changes_only_between_adjacent_states():
    data = build_dataset(random_tree(20, 1), ["low", "high", "mid", "low"] * 5)
    with pytest.raises(InputError, match="order="):
        data.draw_paintings("s", 1, model="ordered")
    for painting in data.draw_paintings("s", 20, model="ordered", order=["low", "mid", "high"], seed=1):
        rank = np.array([2, 0, 1])[painting.segment_regime]
        assert set(np.abs(np.diff(rank))[np.diff(painting.segment_node) == 0]) == {1}


def test_draws_are_distributed_over_trees_and_matched_by_name():
    data = build_dataset([random_tree(8, 1), Tree.from_newick(random_tree(8, 2).to_newick().upper())], [0, 1] * 4)
    reversed_tree = replace(data.trees[1], tips=data.tree.tips[::-1])
    data = build_dataset([*data.trees, reversed_tree], [0, 1] * 4)
    paintings = data.draw_paintings("s", 6, seed=1)
    assert [painting.tree for painting in paintings] == [tree for tree in data.trees for _ in range(2)]
    assert all(painting.tip_regimes.sort_index().tolist() == ["0", "1"] * 4 for painting in paintings)


def test_variant_spellings_and_missing_states_are_reported():
    data = build_dataset(SMALL_TREE, ["grazer", "Grazer ", "grazer", None, "fruit/seed"])
    painting = data.paint("s")
    assert painting.regimes == ("fruit/seed", "grazer") and data.with_values(np.ones(5)).paint("s") is painting
    assert "'Grazer' was read as 'grazer'" in painting.describe()
    assert "1 species without a state" in painting.describe()
    assert "one regime?" in build_dataset(SMALL_TREE, ["grazer"] * 4 + ["grazr"]).paint("s").describe()


@pytest.mark.parametrize(
    ("states", "cause"),
    [(["x"] * 5, "only x"), ([0.5, 1, 2, 3, 4], "whole numbers"), (["Aa", "AA", "b", "b", "b"], "both")],
)
def test_invalid_state_column_is_rejected(states, cause):
    with pytest.raises(InputError, match=cause):
        build_dataset(SMALL_TREE, states).paint("s")


def test_a_large_polytomy_does_not_underflow():
    tree = Tree([-1] + [0] * 3000, [0] + [1] * 3000, [f"t{i:04}" for i in range(3000)])
    assert build_dataset(tree, ["x"] * 1400 + ["y"] * 1600).paint("s").root == "y"
