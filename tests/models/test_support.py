"""Conformance cases that the support table generates: every pair of features is refused as it says, or works."""

import runpy
from dataclasses import fields
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.core.draws import select_draws
from ou_pymc.hypotheses.log_scale import LogScale
from ou_pymc.model.support import OPTION_OWNERS, Feature, Operation, find_features, find_violation

RNG = np.random.default_rng(5)
TREES = [ou.random_tree(14, seed=seed) for seed in (1, 2)]
TABLE = pd.DataFrame(RNG.uniform(1, 3, (14, 4)), TREES[0].tips, list("yzxw")).assign(
    diet=list("aabbb" * 3)[:14], se=0.1
)
ROWS = pd.concat([TABLE, TABLE.assign(y=TABLE.y + RNG.uniform(0, 0.3, 14))])
HYPOTHESIS_TYPES = ou.OU, ou.BM, ou.NP, ou.EB, ou.Shifts, ou.VariableRates, LogScale
# For each feature: the hypotheses that can have it, their options, and the options of `load`.
EVENT_TYPES = ou.Shifts, ou.VariableRates
EXAMPLES = {
    Feature.ONE_TRAIT: (HYPOTHESIS_TYPES, {}, {"trait": "y"}),
    Feature.MULTIPLE_TRAITS: (HYPOTHESIS_TYPES, {}, {"trait": ["y", "z"]}),
    Feature.MULTIPLE_TREES: (HYPOTHESIS_TYPES, {}, {"tree": TREES}),
    Feature.REPLICATES: (HYPOTHESIS_TYPES[:-1], {}, {"table": ROWS, "replicates": True}),
    Feature.NO_COLUMN: (HYPOTHESIS_TYPES, {}, {}),
    Feature.UNSAMPLED: ((ou.OU,), {"sampled": False}, {}),
    Feature.PULL: ((ou.OU,), {"pull": "each"}, {}),
    Feature.INDEPENDENT: (HYPOTHESIS_TYPES, {"independent": True}, {}),
    Feature.TRACKS: ((ou.OU,), {"tracks": ["x"]}, {}),
    Feature.LATENT_PREDICTORS: (HYPOTHESIS_TYPES, {"predictors": ["w"]}, {"se": {"w": "se"}}),
    Feature.VARYING_SLOPES: ((ou.OU, ou.NP, *EVENT_TYPES), {"vary": "beta"}, {}),
    Feature.UNIVARIATE_PROCESS: ((ou.EB,), {}, {}),
    Feature.NO_ANCESTORS: ((ou.NP,), {}, {}),
    Feature.SHIFTS: ((ou.Shifts,), {}, {}),
    Feature.JUMPS: ((ou.VariableRates,), {}, {}),
    Feature.CONVERGENT: ((ou.Shifts,), {"convergent": True}, {}),
    Feature.NO_RATE_SHIFTS: (EVENT_TYPES, {"rates": 0}, {}),
    Feature.DISPERSION: (EVENT_TYPES, {"dispersion": 1}, {}),
    Feature.EVENT_PRIORS: ((ou.Shifts,), {"priors": {"shift_sd": 1.0}}, {}),
    Feature.LOG_SCALE: ((LogScale,), {}, {}),
}


def build_example(pair):
    """The simplest hypothesis and `load` options with both features, or None if they contradict each other."""
    types, options, load_options = zip(*map(EXAMPLES.get, pair), strict=True)
    options, load_options = options[0] | options[1], load_options[0] | load_options[1]
    hypothesis_type = next((each for each in types[0] if each in types[1]), None)
    if Feature.VARYING_SLOPES in pair and Feature.NO_COLUMN in pair:
        hypothesis_type = ou.Shifts
    if Feature.VARYING_SLOPES in pair and not options.keys() & {"predictors", "tracks"}:
        options["predictors"] = ["x"]
    if hypothesis_type in (ou.OU, ou.NP) and Feature.NO_COLUMN not in pair:
        options["regimes"] = "diet"
    needs_traits = {Feature.PULL, Feature.INDEPENDENT} & set(pair)
    load_options = {"tree": TREES[0], "table": TABLE, "trait": ["y", "z"] if needs_traits else "y"} | load_options
    has_replicated_traits = "replicates" in load_options and load_options["trait"] != "y"  # `load` refuses those.
    if hypothesis_type is None or has_replicated_traits or set(pair) == {Feature.ONE_TRAIT, Feature.MULTIPLE_TRAITS}:
        return None
    return hypothesis_type(**options), load_options


def load_example(pair):
    hypothesis, options = CASES[pair]
    options = dict(options)
    return hypothesis, ou.load(options.pop("tree"), options.pop("table"), options.pop("trait"), **options)


def find_pair_violation(pair):
    hypothesis, options = CASES[pair]
    implied = [Feature.ONE_TRAIT if options["trait"] == "y" else Feature.MULTIPLE_TRAITS]
    implied += [Feature.SHIFTS] * isinstance(hypothesis, ou.Shifts)
    return find_violation([*pair, *implied])


def format_pair(pair):
    return "-".join(feature.name.lower() for feature in pair)


CASES = {pair: example for pair in combinations(EXAMPLES, 2) if (example := build_example(pair))}
SUPPORTED = [pair for pair in CASES if not find_pair_violation(pair)]


def test_every_builtin_feature_has_an_example():
    assert set(Feature) - set(EXAMPLES) == {Feature.CUSTOM}


def test_manual_page_matches_table():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_combinations.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["format_page"]()


@pytest.mark.parametrize("name", ["BM", "OU", "NP", "EB", "Lambda", "Shifts", "VariableRates", "Custom"])
def test_foreign_option_raises_unsupported(name):
    hypothesis_type = getattr(ou, name)
    options = {item.name for item in fields(hypothesis_type)} - {"build", "name"}
    assert options == {option for option, owners in OPTION_OWNERS.items() if name in owners}
    for option in OPTION_OWNERS.keys() - options:
        with pytest.raises(ou.Unsupported, match=f"{name} does not take {option}=.*{OPTION_OWNERS[option][0]}"):
            hypothesis_type(**{option: 1})
    with pytest.raises(TypeError, match="misspelled"):
        hypothesis_type(misspelled=1)


@pytest.mark.parametrize("pair", [pair for pair in CASES if pair not in SUPPORTED], ids=format_pair)
def test_unsupported_pair_is_refused_with_reason_and_alternative(pair):
    (hypothesis, data), rule = load_example(pair), find_pair_violation(pair)
    for fit_function in (ou.fit, ou.fit_ml):
        with pytest.raises(ou.Unsupported) as error:
            fit_function(data, hypothesis)
        assert str(error.value) == f"{rule.reason.format(label=hypothesis.label)} {rule.alternative}"


@pytest.mark.parametrize("pair", SUPPORTED, ids=format_pair)
def test_supported_pair_binds_with_both_features(pair):
    hypothesis, data = load_example(pair)
    assert set(pair) <= set(find_features(hypothesis.bind(data, guided=False).spec))


@pytest.mark.slow
@pytest.mark.parametrize("pair", SUPPORTED, ids=format_pair)
def test_supported_pair_runs_every_supported_operation(pair, tmp_path):
    hypothesis, data = load_example(pair)
    fit = ou.fit(data, hypothesis, seed=1, chains=1, draws=8, tune=20, progress=False)
    model, draw = fit.model, select_draws(fit.draws, [3])
    if not model.latent:  # Otherwise the pointwise terms also sum over the species' own branch.
        held_out = model.log_joint(draw) - model.without(np.array([2])).log_joint(draw)
        assert fit.log_pointwise[0, 3, 2] == pytest.approx(held_out[0], abs=1e-7)
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(ou.open_fit(tmp_path / "fit.nc").log_pointwise, fit.log_pointwise)
    assert np.isfinite(fit.predictive(3)).all(axis=None)
    operations = {
        Operation.MAXIMUM_LIKELIHOOD: lambda: ou.fit_ml(data, hypothesis).loglik,
        Operation.PYMC_MODEL: lambda: len(hypothesis.model(data).observed_RVs),
        Operation.ANCESTORS: lambda: fit.ancestors()["mean"].sum(skipna=False),
    }
    for operation, run in operations.items():
        if rule := find_violation(find_features(model.spec), operation):
            with pytest.raises(ou.Unsupported) as error:
                run()
            assert rule.alternative in str(error.value)
        else:
            assert np.isfinite(run())
