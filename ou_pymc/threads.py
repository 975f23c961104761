"""Thread parallelism."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numba

_worker_state = threading.local()


def get_core_count() -> int:
    """Return the number of cores allowed by CPU affinity, the container quota and `NUMBA_NUM_THREADS`."""
    from joblib import cpu_count  # Imported lazily, so that reading data does not load joblib.

    return min(cpu_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` in a thread pool, preserving order. Kernels release the GIL and run in parallel."""
    cancelled = threading.Event()
    with ThreadPoolExecutor(
        get_core_count(), initializer=setattr, initargs=(_worker_state, "cancelled", cancelled)
    ) as pool:
        try:
            return list(pool.map(function, items))
        finally:
            cancelled.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the enclosing `map_in_threads` has exited.

    Long tasks should call this periodically, since only the main thread receives KeyboardInterrupt.
    """
    if hasattr(_worker_state, "cancelled") and _worker_state.cancelled.is_set():
        raise CancelledError
