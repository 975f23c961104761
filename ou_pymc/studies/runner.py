"""The runner for all batch jobs: seeded per task, parallel, checkpointed and resumable."""

import time
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.files import PathLike
from ou_pymc.progress import create_progress_bar
from ou_pymc.studies.output_directory import resume_study, save_results
from ou_pymc.studies.tasks import RETRYABLE_ERRORS, Job, concatenate_parts, run_tasks
from ou_pymc.studies.workers import connect_to_scheduler, retry_on_worker_failure, run_on_cluster, run_on_processes
from ou_pymc.threads import get_core_count

TARGET_CHUNK_SECONDS, WORKER_STARTUP_SECONDS = 1.0, 4.0


@dataclass(frozen=True)
class Runner:
    """Execution options for a batch job. Every function that runs a job accepts these as keyword arguments.

    `out` is a directory in which results are saved as they complete; a second call with the same settings resumes from
    it. Tasks run on `workers` processes (by default all cores, if the estimated run time justifies starting them), or
    on Dask, given a `client` or a `scheduler` address. Results depend on `seed` and not on how tasks are distributed.
    """

    seed: int = 0
    out: PathLike | None = None
    workers: int | None = None
    client: Any = None
    scheduler: str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, int | np.integer) and self.seed >= 0):
            raise InputError(f"The seed must be a whole number, 0 or more, not {self.seed!r}.")
        if self.workers is not None and self.workers < 1:
            raise InputError(f"Cannot run on {self.workers} workers. Give at least one.")

    def run(self, job: Job) -> pd.DataFrame:
        """Return the rows of all tasks, in task order. A failed task has one row, with the reason in `error`."""
        if len(job) < 1:
            raise InputError("There is nothing to run. Ask for at least one replicate.")
        output_directory = None if self.out is None else Path(self.out).expanduser()
        saved_parts = resume_study(output_directory, job, self.seed) if output_directory else []
        parts = [part for part in saved_parts if not part.error.isin(RETRYABLE_ERRORS).all()]
        completed_tasks, attempted_tasks = (
            {task for part in part_list for task in part.task.tolist()} for part_list in (parts, saved_parts)
        )
        pending_tasks = [task for task in range(len(job)) if task not in attempted_tasks]
        with (
            create_progress_bar(type(job).__name__, len(job), self.progress, "tasks") as bar,
            closing(self._run_chunks(job, pending_tasks, sorted(attempted_tasks - completed_tasks))) as results,
        ):
            bar.update(len(completed_tasks))
            for part in results:
                if output_directory:
                    save_results(output_directory, part)
                parts.append(part)
                bar.update(part.task.nunique())
        return concatenate_parts(parts)

    def _run_chunks(self, job: Job, pending_tasks: list[int], retry_tasks: list[int]) -> Generator[pd.DataFrame]:
        """Yield results as they complete. The first tasks run in this process, to measure the time per task.

        `retry_tasks` go to workers however few they are, since they might also crash this process.
        """
        needs_client = not self.client and self.scheduler and (pending_tasks or retry_tasks)
        with connect_to_scheduler(str(self.scheduler)) if needs_client else nullcontext(self.client) as client:
            worker_count, task_seconds = self.workers or get_core_count(), 0.0
            for _ in range(min(len(pending_tasks), 2 if len(pending_tasks) > 4 * worker_count or not client else 0)):
                start = time.perf_counter()
                yield run_tasks(job, self.seed, [pending_tasks.pop(0)])
                task_seconds = time.perf_counter() - start
            chunk_size = int(
                np.clip(
                    TARGET_CHUNK_SECONDS / (task_seconds or TARGET_CHUNK_SECONDS),
                    1,
                    max(len(pending_tasks) / (4 * worker_count), 1),
                )
            )
            chunks = [pending_tasks[start : start + chunk_size] for start in range(0, len(pending_tasks), chunk_size)]
            chunks += [[task] for task in retry_tasks]
            if client:
                yield from retry_on_worker_failure(
                    partial(run_on_cluster, client, job, self.seed), job, chunks, 2 * worker_count
                )
            elif worker_count == 1 or (
                self.workers is None and not retry_tasks and task_seconds * len(pending_tasks) < WORKER_STARTUP_SECONDS
            ):
                yield from (run_tasks(job, self.seed, chunk) for chunk in chunks)
            else:
                yield from retry_on_worker_failure(
                    partial(run_on_processes, worker_count, job, self.seed), job, chunks, 2 * worker_count
                )


def select_successful_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows without an error. Raise `InputError` if there are none."""
    if (table.error != "").all():
        raise InputError(f"Every replicate failed. The first said: {table.error.iloc[0]}")
    return table[table.error == ""].infer_objects()


def describe_failures(table: pd.DataFrame) -> list[str]:
    """Return a list with one sentence on the failed tasks, or an empty list if none failed."""
    errors = table.error[table.error != ""]
    return (
        [f"{len(errors)} of {table.task.nunique()} tasks failed and are not counted. The first said: {errors.iloc[0]}"]
        if len(errors)
        else []
    )
