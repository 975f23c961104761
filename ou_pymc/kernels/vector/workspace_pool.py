"""A pool of workspaces, each held by one likelihood evaluation at a time.

The vector model of a large tree is too large for the allocator to cache, and faulting in new pages costs more than the
message passes. A pool has one row per concurrent thread. A row's first entry is its lock: zero while it is free.
"""

import numpy as np

from ou_pymc.compilation.decorators import inline
from ou_pymc.compilation.intrinsics import exchange_lock

POOL_SIZE, HEADER_SIZE = 16, 8  # Unused rows take no physical memory. The header is one cache line.


def allocate_workspace_pool(workspace_size: int) -> np.ndarray:
    return np.zeros((POOL_SIZE, HEADER_SIZE + workspace_size))


@inline
def acquire_workspace(workspace_pool: np.ndarray, workspace_size: int) -> np.ndarray:
    """Return a row with at least `workspace_size` entries after its header.

    It comes from `workspace_pool` if a row there is free and large enough, and is newly allocated otherwise.
    """
    for row in range(len(workspace_pool) if workspace_pool.shape[1] >= HEADER_SIZE + workspace_size else 0):
        if exchange_lock(workspace_pool[row], 1) == 0:
            return workspace_pool[row]
    return np.empty(HEADER_SIZE + workspace_size)


@inline
def release_workspace(row: np.ndarray) -> None:
    exchange_lock(row, 0)
