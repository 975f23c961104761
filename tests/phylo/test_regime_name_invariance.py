"""Results do not depend on the names of the regimes, or on the order of rows and children."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.hypotheses.difference import Difference
from ou_pymc.model.model import Model
from ou_pymc.storage.records import decode_spec, encode_spec

TREE = ou.random_tree(30, seed=3)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(30))
NAME_PERMUTATIONS = ["".join(names) for names in permutations("abc")]
# Alternating states saturate the Markov rate, so the ancestors tie. The counts of the states are equal too.
CODES = np.arange(30) % 3
VALUES = ou.BM().simulate(TEMPLATE_DATA, seed=1, sigma2=0.3, x0=0).to_numpy() + 0.4 * CODES


def reverse_children(tree):
    def format_clade(node):
        children = np.flatnonzero(tree.parent == node)[::-1]
        label = f"({','.join(map(format_clade, children))})" if children.size else tree.clade(node)[0]
        return f"{label}:{float(tree.length[node])!r}"

    return ou.Tree.from_newick(format_clade(0) + ";")


def load_with_regime_names(names, trees=TREE, reverse_rows=False):
    table = pd.DataFrame({"y": VALUES, "diet": np.array(list(names))[CODES]}, TREE.tips)
    table.loc[list(TREE.tips[:3]), "diet"] = None
    return ou.load(trees, table[::-1] if reverse_rows else table, "y")


def decode_painting(painting, names):
    """The code of the regime at each node, by clade."""
    regimes = np.array(painting.regimes)[painting.node_regime]
    return {frozenset(painting.tree.clade(node)): names.index(regime) for node, regime in enumerate(regimes)}


@pytest.mark.parametrize("model", ["equal", "free", "ordered"])
def test_reconstruction_and_stochastic_maps_are_invariant(model):
    def compute_paintings(data, names):
        order = list(names) if model == "ordered" else None
        maps = data.draw_paintings("diet", 2, model=model, order=order, seed=1)
        return [decode_painting(painting, names) for painting in [data.paint("diet", model, order), *maps]]

    expected = compute_paintings(load_with_regime_names("abc"), "abc")
    for names in NAME_PERMUTATIONS[1:]:
        assert (
            compute_paintings(load_with_regime_names(names, reverse_children(TREE), reverse_rows=True), names)
            == expected
        )


def test_tied_ancestors_take_the_modal_state():
    states = np.array(list("zaz" * 10))
    data = ou.load(TREE, pd.DataFrame({"y": VALUES, "diet": states}, TREE.tips), "y")
    assert data.markov("diet").compute_marginals()[0] == pytest.approx(0.5, abs=1e-10)
    assert data.paint("diet").root == "z"


@pytest.mark.parametrize("trees", [TREE, [TREE, ou.random_tree(30, seed=4)]], ids=["one tree", "sample of trees"])
def test_maximum_likelihood_is_invariant(trees):
    logliks = [
        [
            ou.fit_ml(load_with_regime_names(names, trees), ou.OU("diet", merge=merge)).loglik
            for merge in ({}, {names[0]: "merged", names[1]: "merged"})
        ]
        for names in ("abc", "bca", "cab")
    ]
    np.testing.assert_allclose(logliks[1:], [logliks[0]] * 2, atol=1e-4)


def test_importance_weights_of_guided_maps_are_invariant():
    hypothesis = ou.OU(ou.Stochastic("diet", size=4))
    first, second = (
        hypothesis.classical(load_with_regime_names(names)).histories.log_weights for names in ("abc", "bca")
    )
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_root_regime_of_a_sampled_history_is_invariant():
    histories = {names: ou.OU("diet").bind(load_with_regime_names(names)).histories for names in NAME_PERMUTATIONS}
    assert len({names.index(history.regimes[history.root_regime]) for names, history in histories.items()}) == 1


def test_reference_regime_of_the_difference_rival_is_invariant():
    indicators = []
    for names in NAME_PERMUTATIONS:
        groups = dict(zip(TREE.tips, np.array(list(names))[CODES].tolist(), strict=True))
        indicators.append(Difference(groups=groups).terms(load_with_regime_names(names)).dummies)
    np.testing.assert_array_equal(indicators[1:], [indicators[0]] * 5)


@pytest.mark.parametrize("merge", [{}, {"b": "c"}])
def test_saved_sampled_history_keeps_root_regime_of_its_priors(merge, tmp_path):
    data = ou.load(TREE, pd.DataFrame({"y": VALUES, "diet": list("zaz" * 9 + "zbz")}, TREE.tips), "y")
    model = ou.OU("diet", merge=merge).bind(data)
    record_without_painting = {key: value for key, value in encode_spec(model.spec).items() if key != "paintings"}
    legacy_model = Model(decode_spec(record_without_painting, model.hypothesis, data))
    assert (model.histories.first.root, legacy_model.histories.first.root) == ("z", "a")
    fit = ou.fit(data, model.hypothesis, draws=5, tune=5, seed=1, progress=False)
    for expected in (fit, replace(fit, model=legacy_model)):
        expected.save(path := tmp_path / f"{expected.model.histories.first.root}.nc")
        reopened = ou.open_fit(path)
        np.testing.assert_allclose(reopened.log_prior, expected.log_prior)
