"""Recovery of `Runner` from task, worker, file and disk failures."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil
import pytest

import ou_pymc as ou

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
WORKER_FAILURE_MESSAGE = "its workers died"


def make_job(size=24, hook=None):
    """A job whose tasks call `hook(task)` and return a random number. Its class is local, to be pickled by value."""

    @dataclass(frozen=True)
    class RandomNumberJob:
        size: int

        def __len__(self):
            return self.size

        def key(self, task):
            return {}

        def run(self, task, rng):
            if hook:
                hook(task)
            return [{"value": rng.random()}]

    return RandomNumberJob(size)


def make_raising_hook(error, failing_task):
    def hook(task):
        if task == failing_task:
            raise error

    return hook


def make_exit_hook(*tasks):
    def hook(task):
        if task in tasks:
            os._exit(1)

    return hook


def run_job(job, workers=1, **options):
    return ou.Runner(workers=workers, progress=False, **options).run(job)


def get_errors(table):
    return table.set_index("task").error[lambda error: error != ""].to_dict()


def test_panic_fails_only_its_task():
    panic = type("PanicException", (BaseException,), {})("not finite")
    table = run_job(make_job(hook=make_raising_hook(panic, failing_task=7)))
    assert (get_errors(table), len(table)) == ({7: "PanicException: not finite"}, 24)


@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_corrupt_part_file_is_recomputed(tmp_path, retained_fraction):
    expected = run_job(make_job(), out=tmp_path)
    part = sorted(tmp_path.glob("part-*"))[2]
    missing_tasks = set(pd.read_parquet(part).task)
    os.truncate(part, int(retained_fraction * part.stat().st_size))
    with pytest.warns(UserWarning, match=part.name):
        assert set(ou.read_results(tmp_path).task) == set(range(24)) - missing_tasks
    rerun_tasks = []
    pd.testing.assert_frame_equal(run_job(make_job(hook=rerun_tasks.append), out=tmp_path), expected)
    assert set(rerun_tasks) == missing_tasks
    pd.testing.assert_frame_equal(ou.read_results(tmp_path), expected)


@pytest.mark.slow
def test_task_that_crashes_worker_fails_alone_and_is_retried_on_resume(tmp_path):
    expected = run_job(make_job())
    for _ in range(2):  # On resume, task 9 is the only one left and must still run in a worker process.
        table = run_job(make_job(hook=make_exit_hook(9)), workers=2, out=tmp_path)
        assert get_errors(table) == {9: WORKER_FAILURE_MESSAGE}
        pd.testing.assert_frame_equal(table.drop(9), expected.drop(9))
    assert get_errors(ou.read_results(tmp_path)) == {9: WORKER_FAILURE_MESSAGE}
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), expected)
    pd.testing.assert_frame_equal(ou.read_results(tmp_path), expected)


def test_single_worker_crash_loses_no_results(tmp_path):
    def exit_once(task):
        if task == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    pd.testing.assert_frame_equal(run_job(make_job(hook=exit_once), workers=2), run_job(make_job()))
    assert (tmp_path / "died").exists()


@pytest.mark.slow
def test_run_stops_after_repeated_worker_crashes(tmp_path):
    table = run_job(make_job(hook=make_exit_hook(*range(2, 24))), workers=2, out=tmp_path)
    assert list(table.error[:7]) == ["", "", *[WORKER_FAILURE_MESSAGE] * 5]
    assert list(table.error[7:].str.contains("not run")) == [True] * 17
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), run_job(make_job()))


def test_cluster_fails_only_task_that_crashes_workers(tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"allowed_failures": 0},
    ) as cluster:
        table = run_job(make_job(hook=make_exit_hook(9)), scheduler=cluster.scheduler_address, out=tmp_path)
    assert get_errors(table) == {9: WORKER_FAILURE_MESSAGE}
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), run_job(make_job()))


def test_out_of_memory_task_is_retried_on_resume(tmp_path):
    assert get_errors(run_job(make_job(hook=make_raising_hook(MemoryError, failing_task=9)), out=tmp_path)) == {
        9: "it ran out of memory"
    }
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), run_job(make_job()))
    pd.testing.assert_frame_equal(ou.read_results(tmp_path), run_job(make_job()))


def test_part_file_with_only_failed_tasks_is_retried(tmp_path):
    expected = run_job(make_job(), out=tmp_path)
    part = sorted(tmp_path.glob("part-*"))[2]
    pd.read_parquet(part)[["task"]].assign(error=WORKER_FAILURE_MESSAGE).to_parquet(part)
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), expected)
    pd.testing.assert_frame_equal(ou.read_results(tmp_path), expected)


BLOCKING_SCRIPT = """
import os, time
import ou_pymc as ou

class BlockingJob:
    def __len__(self):
        return 10

    def key(self, task):
        return {}

    def run(self, task, rng):
        if task >= 2:
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(120)
        return [{}]

ou.Runner(workers=2, progress=False).run(BlockingJob())
"""


def test_workers_exit_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", BLOCKING_SCRIPT], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
    _, remaining = psutil.wait_procs(workers, timeout=20)
    alive = [worker for worker in remaining if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in alive:
        worker.kill()
    assert alive == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [1, 2])
def test_full_disk_stops_run_and_preserves_saved_parts(tmp_path, monkeypatch, workers):
    original_fsync = os.fsync

    def fail_when_disk_full(descriptor):
        if len(list(tmp_path.glob("part-*"))) == 3:
            raise OSError(28, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(ou.InputError, match="No space left"):
        patch.setattr(os, "fsync", fail_when_disk_full)
        run_job(make_job(), workers, out=tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", *[".parquet"] * 3]
    pd.testing.assert_frame_equal(run_job(make_job(), out=tmp_path), run_job(make_job()))


def test_output_directory_under_regular_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ou.InputError, match="Cannot write"):
        run_job(make_job(), out=tmp_path / "file" / "out")


@pytest.mark.parametrize("text", ["", "[]", "{}"])
def test_corrupt_settings_are_rejected(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(ou.InputError, match="no readable settings"):
        run_job(make_job(), out=tmp_path)


def test_output_directory_expands_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    pd.testing.assert_frame_equal(run_job(make_job(), out="~/out"), ou.read_results("~/out"))
    assert json.loads((tmp_path / "home" / "out" / "settings.json").read_text())["size"] == 24


def test_format_1_study_resumes(tmp_path):
    directory = shutil.copytree(SAVED_DIRECTORY / "format-1-study", tmp_path / "study")
    saved = ou.read_results(directory)
    (directory / "part-000000002.parquet").unlink()
    ou.study(triples=3, paintings=1, subtrees=2, datasets=10, out=directory, progress=False)
    resumed = ou.read_results(directory)
    pd.testing.assert_frame_equal(resumed[resumed.task < 2], saved[saved.task < 2])
    assert (list(resumed.task), get_errors(resumed)) == (list(saved.task), {})
