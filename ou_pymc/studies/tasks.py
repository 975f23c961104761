"""The job protocol, and the conversion of task results to table rows."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from ou_pymc.errors import InputError

# Failures that may be transient, so a resumed run retries the task. These strings are stored in part files.
WORKERS_DIED, OUT_OF_MEMORY = "its workers died", "it ran out of memory"
RETRYABLE_ERRORS = (WORKERS_DIED, OUT_OF_MEMORY)
NOT_RUN = "it was not run, because workers kept dying. If memory is short, use fewer"


class Job(Protocol):
    """A dataclass whose fields fully determine its results."""

    def __len__(self) -> int: ...

    def key(self, task: int) -> dict[str, Any]:
        """Return the columns that identify `task`, which are recorded even if it fails."""

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        """Run `task` and return its result rows."""


@runtime_checkable
class DivisibleJob(Protocol):
    """A job whose size grows with its task count, so each worker receives only a subset."""

    def select_tasks(self, tasks: list[int]) -> Job:
        """Return the job restricted to `tasks`, with their indices unchanged."""


def run_tasks(job: Job, seed: int, tasks: list[int]) -> pd.DataFrame:
    """Run `tasks` and return their rows. An exception is recorded as a row, and the remaining tasks still run."""
    rows = []
    for task in tasks:
        try:
            results = [row | {"error": ""} for row in job.run(task, np.random.default_rng([seed, task]))]
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # A Rust panic, as in the sampler, is not an `Exception`.
            results = [{"error": _format_error(error)}]
        key = {"task": task, **job.key(task)}
        rows += [key | row for row in results]
    return pd.DataFrame(rows)


def build_failure_rows(job: Job, tasks: list[int], reason: str) -> pd.DataFrame:
    return pd.DataFrame([{"task": task, **job.key(task), "error": reason} for task in tasks])


def _format_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def concatenate_parts(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `parts` into a table that does not depend on how the tasks were partitioned."""
    table = pd.concat(sorted(parts, key=lambda part: part.task.iloc[0]), ignore_index=True).infer_objects()
    table = table.sort_values("task", kind="stable", ignore_index=True)
    return table[[*table.columns.drop("error"), "error"]]
