"""The runner, and the studies that use it."""

import os
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import chi2

import ou_pymc as ou
from ou_pymc.kernels.scalar.panel import MODELS
from ou_pymc.storage.fingerprint import fingerprint_value
from ou_pymc.studies.cressler import CresslerDesign, Subtree, simulate_poisson_painting

RUN_OPTIONS = {"progress": False}


def make_counting_job(size=40, directory=None):
    @dataclass(frozen=True)
    class CountingJob:
        size: int

        def __len__(self):
            return self.size

        def key(self, task):
            return {"group": task % 3}

        def run(self, task, rng):
            if task == 5:
                raise ZeroDivisionError("injected")
            if directory and task == 20 and (trigger_file := next(directory.glob("trigger-*"), None)):
                trigger_file.unlink()
                if trigger_file.name == "trigger-exit":
                    os._exit(1)
                raise KeyboardInterrupt
            if directory:
                time.sleep(0.01)
                with (directory / "log").open("a") as log:
                    print(task, file=log)
            return [{"value": rng.random(), "count": task}]

    return CountingJob(size)


def test_results_are_independent_of_worker_count_and_record_failures():
    serial = ou.Runner(seed=3, workers=1, **RUN_OPTIONS).run(make_counting_job())
    pd.testing.assert_frame_equal(serial, ou.Runner(seed=3, workers=2, **RUN_OPTIONS).run(make_counting_job()))
    assert list(serial.task) == list(range(40))
    assert (serial.error[5], serial.group[5]) == ("ZeroDivisionError: injected", 2)
    assert not serial.value.equals(ou.Runner(seed=4, **RUN_OPTIONS).run(make_counting_job()).value)


def test_interrupted_run_resumes_and_rejects_changed_settings(tmp_path):
    job, options = make_counting_job(directory=tmp_path), {"out": tmp_path / "out", "workers": 1, **RUN_OPTIONS}
    (tmp_path / "trigger-interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        ou.Runner(**options).run(job)
    saved = ou.read_results(tmp_path / "out").task
    assert 2 < len(saved) <= 20
    (tmp_path / "log").unlink()
    pd.testing.assert_frame_equal(ou.Runner(**options).run(job), ou.Runner(**RUN_OPTIONS).run(make_counting_job()))
    assert set(map(int, (tmp_path / "log").read_text().split())) == set(range(40)) - set(saved)
    for runner, changed_setting in ((ou.Runner(seed=1, **options), "seed"), (ou.Runner(**options), "size")):
        with pytest.raises(ou.InputError, match=changed_setting):
            runner.run(make_counting_job(41) if changed_setting == "size" else job)


def test_cluster_recovers_from_worker_crash(tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "trigger-exit").touch()
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        table = ou.Runner(scheduler=cluster.scheduler_address, **RUN_OPTIONS).run(make_counting_job(directory=tmp_path))
    assert not (tmp_path / "trigger-exit").exists()
    pd.testing.assert_frame_equal(table, ou.Runner(**RUN_OPTIONS).run(make_counting_job()))


def test_resume_rejects_changed_data(tmp_path):
    data = ou.example("flower")
    first = ou.bootstrap(ou.fit_ml(data, ou.BM()), 10, out=tmp_path, **RUN_OPTIONS)
    resumed = ou.bootstrap(ou.fit_ml(ou.example("flower"), ou.BM()), 10, out=tmp_path, **RUN_OPTIONS)
    pd.testing.assert_frame_equal(first.table, resumed.table)
    with pytest.raises(ou.InputError, match="other settings"):
        ou.bootstrap(ou.fit_ml(data.drop(data.species[0]), ou.BM()), 10, out=tmp_path, **RUN_OPTIONS)


def test_bootstrap_of_brownian_rate_is_chi_squared():
    fit = ou.fit_ml(ou.example("flower"), ou.BM())
    interval = ou.bootstrap(fit, 2000, **RUN_OPTIONS).table.loc["sigma2", ["lower", "upper"]].to_numpy(float)
    np.testing.assert_allclose(interval, fit.params["sigma2"] * chi2.ppf([0.025, 0.975], 24) / 25, rtol=0.06)


@pytest.mark.slow
def test_monte_carlo_of_nested_regressions_matches_chi_squared():
    data = ou.example("anoles")
    result = ou.monte_carlo(*(ou.fit_ml(data, ou.BM(predictors=p)) for p in ((), ["LAM"])), 1000, **RUN_OPTIONS)
    assert np.quantile(result.under_null, 0.95) == pytest.approx(3.84, abs=0.7)
    assert result.p_value == pytest.approx(chi2.sf(result.observed, 1), abs=0.04)
    assert 0 <= result.overlap <= 1.05 - result.power + 0.01
    assert "p = " in ou.plot_monte_carlo(result, Figure()).figure.get_suptitle()


def test_power_increases_with_phi():
    data, hypothesis = ou.example("flower"), ou.OU("rafflesiaceae")
    result = ou.power(data, hypothesis, eta=2, phi=[0.2, 10], size=60, **RUN_OPTIONS)
    assert result.table.OU2[2, 0.2] < 0.3
    assert result.table.OU2[2, 10] + result.table.NP[2, 10] > 0.95
    np.testing.assert_allclose(result.table.power, (60 * result.table.OU2 + 0.5) / 61)
    np.testing.assert_allclose(result.replicates["true phi"], result.replicates.phi)
    assert len(ou.plot_power(result, Figure()).texts) == 2
    bayesian = ou.power(
        ou.fit_ml(data, hypothesis), rivals={"BM": ou.BM()}, size=2, criterion="evidence", **RUN_OPTIONS
    )
    assert bayesian.table.BM.iloc[0] == 0


def test_batched_fits_match_fit_ml():
    rng, design = np.random.default_rng(0), CresslerDesign(ou.example("anoles").tree, paintings=6)
    for painting, size in zip(design.painted, (10, 11, 15, 20, 35, 50), strict=True):
        subtree = Subtree.draw(painting, size, rng)
        traits = subtree.simulate(*rng.uniform(0.2, 5, 2), 10, rng)
        _, logliks, estimates = subtree.fit(traits)
        subtree_painting = painting.subtree([painting.tree.tips[tip] for tip in subtree.tips])
        panel = [
            ou.BM(),
            ou.OU(),
            ou.OU(subtree_painting, merge={"C": "B"}),
            ou.OU(subtree_painting, merge={"A": "B"}),
            ou.OU(subtree_painting),
            ou.NP(subtree_painting),
        ]
        for values, batched_logliks, estimate in zip(traits, logliks.T, estimates.T, strict=True):
            fits = ou.fit_ml(
                ou.Dataset.from_arrays(subtree_painting.tree, values), dict(zip(MODELS, panel, strict=True))
            )
            np.testing.assert_allclose(batched_logliks, [fit.loglik for fit in fits.values()], atol=1e-3)
            if 0.05 < estimate[0] < 10:
                rows = [fits["OU3"].rows[row][0] for row in ("eta", "phi", "theta[A]", "theta[B]", "theta[C]")]
                np.testing.assert_allclose(estimate, rows, rtol=0.02, atol=0.02)
        ancestors = [
            sum(tip in subtree_painting.tree.clade(node) for node in range(subtree_painting.tree.num_nodes)) - 1
            for tip in subtree_painting.tree.tips
        ]
        assert subtree.shape["imbalance"] == pytest.approx(np.mean(ancestors) / sum(2 / i for i in range(2, size + 1)))
        length_fractions = (
            np.bincount(subtree_painting.segment_regime, subtree_painting.segment_length)
            / subtree_painting.tree.length.sum()
        )
        assert subtree.shape["branch_evenness"] == pytest.approx(
            -length_fractions @ np.log(length_fractions) / np.log(3)
        )


def test_poisson_painting_has_expected_change_rate():
    tree, rng = ou.random_tree(300, seed=1), np.random.default_rng(0)
    changes = np.mean([simulate_poisson_painting(tree, rng).num_changes for _ in range(30)])
    assert changes == pytest.approx(tree.length.sum() / 0.6, rel=0.06)


def test_small_study_reproduces_power_pattern():
    study = ou.study(triples=60, paintings=2, subtrees=4, datasets=20, **RUN_OPTIONS)
    assert (study.table[list(MODELS)].sum(axis=1) == 20).all()
    assert len(study.table) == 480
    assert study.regions.OU3["above 3", "above 3"] > 0.7 > 0.3 > study.regions.OU3["below 1", "below 1"]
    assert study.regressions.loc["power", "SNR, size"] > 0.75
    assert "not the paper's tree" in " ".join(repr(study).split())
    assert [ou.plot_study(study, number, Figure()).size for number in (2, 5)] == [6, 9]


def test_misspecified_model_has_lower_coverage():
    data = ou.example("anoles")
    noisy = data.with_values(ou.BM(noise=True).simulate(data, seed=1, sigma2=0.1, x0=0, noise=0.15))
    generating = ou.fit_ml(noisy, {"noisy": ou.BM(noise=True)})
    table = ou.misspecification(
        generating, {"BM": ou.BM(noise=False), "noisy": ou.BM()}, 4, workers=1, **RUN_OPTIONS
    ).table
    assert table.coverage["noisy", "BM", "sigma2"] == 0 < table.coverage["noisy", "noisy", "sigma2"]
    assert table.disagreement.max() < 0.1


def test_missed_shifts_increase_with_threshold():
    table = ou.shift_errors(ou.random_tree(40, seed=1), shifts=1, eta=5, phi=20, size=1, workers=1, **RUN_OPTIONS).table
    assert table.missed["model is right", 0.5] == 0
    assert all(group.is_monotonic_increasing for _, group in table.missed.groupby("scenario"))


def test_invalid_trait_does_not_affect_other_traits():
    data = ou.example("anoles")
    table = ou.fit_many(
        data.tree, data.table, {"BM": ou.BM()}, traits=["SVL", "ecomorph", "TL"], ml=True, **RUN_OPTIONS
    )
    assert "text where numbers are needed" in table.error[table.trait == "ecomorph"].item()
    actual = table.query("trait == 'TL' and quantity == 'sigma2'").estimate.item()
    assert actual == ou.fit_ml(data.with_trait("TL"), ou.BM()).params["sigma2"]
    groups = ou.fit_many(data.tree, data.table, {"BM": ou.BM()}, traits="SVL", by="ecomorph", ml=True, **RUN_OPTIONS)
    assert groups.groupby("clade").species.first().to_dict() == data.table.ecomorph.value_counts().to_dict()


def test_fingerprint_depends_on_closure_values():
    def make_builder(scale):
        return lambda data: scale

    fingerprints = [fingerprint_value(ou.Custom(make_builder(scale))) for scale in (1, 1, 2)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
