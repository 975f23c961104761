"""Dask workers with several threads, on a local cluster."""

import threading
import time
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor
import pytest

import ou_pymc as ou

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 4, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def run_job(client, hypothesis, task_function):
    @dataclass(frozen=True)
    class Job:
        hypothesis: Any

        def __len__(self):
            return 4

        def key(self, task):
            return {}

        def run(self, task, rng):
            return [{"value": task_function(task)}]

    return ou.Runner(client=client, progress=False).run(Job(hypothesis))


@pytest.mark.parametrize("hypothesis", [ou.Custom(print), ou.BM(priors={"sigma2": pm.Gamma.dist(2, 10)})])
def test_tasks_do_not_see_or_leak_pytensor_flags(client, hypothesis):
    def get_flag():
        return pytensor.config.traceback__limit

    def change_flag(task):
        with pytensor.config.change_flags(traceback__limit=100 + task):
            time.sleep(0.2)
            return get_flag()

    initial_flags = client.run(get_flag)
    assert list(run_job(client, hypothesis, change_flag).value) == [100, 101, 102, 103]
    assert client.run(get_flag) == initial_flags


def test_tasks_without_pytensor_run_concurrently(client):
    client.run(lambda dask_worker: setattr(dask_worker, "barrier", threading.Barrier(4)))
    rows = run_job(client, ou.BM(), lambda task: distributed.get_worker().barrier.wait(timeout=30))
    assert sorted(rows.value) == [0, 1, 2, 3]
