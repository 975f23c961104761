"""Small matrices whose size is a compile-time constant, so that their loops unroll.

`state` is a tuple with one entry for each of the d state coordinates; only its length is used. Passing an array instead
gives slower code that is compiled once for every d. A block has shape (d, d + 2): a matrix, a vector in column d and,
for observations, their variances in column d + 1.
"""

from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, inline_no_refcount, kernel
from ou_pymc.compilation.intrinsics import MAX_STATE_DIMENSION

type State = Any


def make_static_state(dimension: int) -> State:
    return (0,) * dimension


@kernel
def make_dynamic_state(dimension: int) -> State:
    return np.zeros(min(dimension, MAX_STATE_DIMENSION), np.int64)


@kernel
def make_null_state(dimension: int) -> None:
    """Return None, the `state` of a likelihood that does not use the vector model."""


@inline
def allocate_blocks(state: State, block_count: int) -> np.ndarray:
    return np.empty((block_count, len(state), len(state) + 2))


@inline_no_refcount
def copy_block(source: np.ndarray, target: np.ndarray) -> None:
    for r in range(source.shape[0]):
        for c in range(source.shape[1]):
            target[r, c] = source[r, c]


@inline_no_refcount
def clear_block(target: np.ndarray) -> None:
    for r in range(target.shape[0]):
        for c in range(target.shape[1]):
            target[r, c] = 0.0


@inline_no_refcount
def multiply_blocks(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Write the product of the (d, d) matrices of `left` and `right` to `out`, which must not alias either."""
    d = len(out)
    for r in range(d):
        for c in range(d):
            out[r, c] = left[r, 0] * right[0, c]
        for k in range(1, d):
            for c in range(d):
                out[r, c] += left[r, k] * right[k, c]


@inline_no_refcount
def transpose_block(source: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(out)):
        for c in range(len(out)):
            out[r, c] = source[c, r]
