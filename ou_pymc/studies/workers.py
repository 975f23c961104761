"""Execution of task chunks on local processes or a Dask cluster, with recovery from worker crashes."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext, suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import cloudpickle
import pandas as pd
import psutil

from ou_pymc.errors import InputError
from ou_pymc.studies.tasks import NOT_RUN, WORKERS_DIED, DivisibleJob, Job, build_failure_rows, run_tasks

type Chunks = list[list[int]]
type ChunkExecutor = Callable[[Chunks], Iterator[pd.DataFrame]]  # yields the rows of each completed chunk

MAX_CONSECUTIVE_CRASHES = 5  # This many consecutive crashes suggest a common cause, so the remaining tasks are not run.

# PyTensor's configuration is global to the process, and its compiled functions are not thread-safe. A pickle names
# the modules of its classes, which shows whether a job uses PyTensor.
PYTENSOR_MODULES = (b"pytensor.tensor", b"ou_pymc.hypotheses.custom")
_PYTENSOR_LOCK = threading.Lock()


def retry_on_worker_failure(
    execute_chunks: ChunkExecutor, job: Job, chunks: Chunks, in_flight_count: int
) -> Iterator[pd.DataFrame]:
    """Yield the rows of every chunk, from workers that process `in_flight_count` chunks at a time.

    After a crash, the in-flight tasks are rerun individually, so that only a task that crashes its worker fails.
    """
    crash_count = 0
    while chunks:
        unfinished = {chunk[0]: chunk for chunk in chunks}
        for part in execute_chunks(chunks):
            del unfinished[part.task.iloc[0]]
            crash_count = 0
            yield part
        chunks = list(unfinished.values())
        in_flight_tasks, chunks = list(chain.from_iterable(chunks[:in_flight_count])), chunks[in_flight_count:]
        while in_flight_tasks and crash_count < MAX_CONSECUTIVE_CRASHES:
            single_task = [in_flight_tasks.pop(0)]
            parts = list(execute_chunks([single_task]))
            crash_count = 0 if parts else crash_count + 1
            yield from parts or [build_failure_rows(job, single_task, WORKERS_DIED)]
        if crash_count == MAX_CONSECUTIVE_CRASHES:
            yield from (build_failure_rows(job, tasks, NOT_RUN) for tasks in (in_flight_tasks, *chunks) if tasks)
            return


def run_on_processes(worker_count: int, job: Job, seed: int, chunks: Chunks) -> Iterator[pd.DataFrame]:
    """Yield results as they complete, until a worker crash breaks the process pool."""
    from joblib import Parallel, delayed

    pool = Parallel(
        worker_count,
        return_as="generator_unordered",
        batch_size=1,
        initializer=_exit_with_parent,
        initargs=(os.getpid(),),
    )
    with suppress(BrokenProcessPool):
        results = pool(
            delayed(_run_serialized_job)(payload, seed, chunk)
            for payload, chunk in _serialize_chunks(job, chunks, bytes)
        )
        try:
            for part in results:  # noqa: UP028 - `yield from` would close them before the warning is silenced
                yield part
        finally:
            # Suppress the warning about cancelled tasks; the error already gives the cause.
            with warnings.catch_warnings(action="ignore"):
                results.close()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this worker when `parent_pid` exits, since a killed parent cannot terminate its workers."""

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def connect_to_scheduler(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A cluster needs Dask. Install this package with its extra: pip install '.[dask]'.") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}. Check the address and that it runs.") from error


def run_on_cluster(client: Any, job: Job, seed: int, chunks: Chunks) -> Iterator[pd.DataFrame]:
    """Yield results as they complete. Dask retries a crashed worker's chunks, but drops one after repeated crashes."""
    from distributed import KilledWorker, as_completed

    payloads = _serialize_chunks(job, chunks, lambda payload: client.submit(bytes, payload, pure=False))
    futures = {client.submit(_run_serialized_job, payload, seed, chunk, pure=False) for payload, chunk in payloads}
    try:
        for future in as_completed(futures, loop=client.loop):
            futures.remove(future)
            with suppress(KilledWorker):
                yield future.result()
    finally:
        client.cancel(list(futures))


def _serialize_chunks(job: Job, chunks: Chunks, broadcast: Callable[[bytes], Any]) -> Iterator[tuple[Any, list[int]]]:
    """Pair each chunk with its payload: its pickled subset of `job`, or `broadcast` of the whole pickled job."""
    if isinstance(job, DivisibleJob):
        return ((cloudpickle.dumps(job.select_tasks(chunk)), chunk) for chunk in chunks)
    shared_payload = broadcast(cloudpickle.dumps(job))
    return ((shared_payload, chunk) for chunk in chunks)


@lru_cache(maxsize=1)
def _deserialize_job(payload: bytes) -> Job:
    """Unpickle a job. The cache keeps the job and its compiled functions between chunks."""
    return cloudpickle.loads(payload)


def _run_serialized_job(payload: bytes, seed: int, tasks: list[int]) -> pd.DataFrame:
    with _PYTENSOR_LOCK if any(module in payload for module in PYTENSOR_MODULES) else nullcontext():
        return run_tasks(_deserialize_job(payload), seed, tasks)
