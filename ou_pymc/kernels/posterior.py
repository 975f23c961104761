"""The log posterior and its gradient as C callbacks for nutpie.

They are compiled once and shared by all hypotheses, trees and traits, which are passed as a table of addresses.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import carray, types

from ou_pymc.compilation.decorators import callback, inline, kernel
from ou_pymc.compilation.intrinsics import cast_to_pointer
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior, backpropagate_prior
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.process import ProcessConfig

DOUBLE_POINTER = types.CPointer(types.double)
SIGNATURE = types.int64(types.uint64, DOUBLE_POINTER, DOUBLE_POINTER, DOUBLE_POINTER, types.voidptr)
TABLE_ROWS, FIRST_EXTRA_ROW = 16, 6  # The fields of the likelihood data after `forest` start at row FIRST_EXTRA_ROW.
type VariancePairs = tuple[int, int, int]  # first diffusion coordinate, first noise coordinate, pair count
NOT_FINITE = 4  # nutpie's code for a point that it should treat as a divergence


def build_address_table(data: Any, prior: Prior, with_likelihood: bool, pairs: VariancePairs) -> np.ndarray:
    """Return the table that `log_posterior` reads: one row per array (address, shape) or scalar of `data`.

    The caller must keep the arrays alive. In the sampler's position, `pairs` are parameterized as `split_total_sd`
    expects.
    """
    fields = (*data.forest, prior.coordinates, prior.tape, *data[2:])
    table = np.zeros((TABLE_ROWS, 7), np.int64)
    table[-1, :3] = pairs
    table[0] = *data.process, prior.size, prior.inputs, prior.address, with_likelihood
    for row, field in zip(table[1:], fields, strict=False):
        entries = (field.ctypes.data, *field.shape) if isinstance(field, np.ndarray) else np.ravel(field or 0)[:1]
        row[: len(entries)] = entries
    return table


@inline
def split_total_sd(u: np.ndarray, diffusion_index: int, noise_index: int) -> None:
    """Transform one pair of `u` from the sampler's position to the coordinates, in place.

    Where diffusion and noise are confounded, the posterior of their log sds is a narrow L-shaped ridge that NUTS cannot
    follow. So the position has the log sd of their sum at `diffusion_index`, and preserves the difference between the
    two entries. The Jacobian is 1.
    """
    log_ratio = u[noise_index] - u[diffusion_index]
    excess = max(log_ratio, 0.0) + 0.5 * math.log1p(math.exp(-2 * abs(log_ratio)))
    u[diffusion_index], u[noise_index] = u[diffusion_index] - excess, u[noise_index] - excess


@kernel
def transform_positions(positions: np.ndarray, pairs: VariancePairs) -> np.ndarray:
    u = positions.copy()
    for row in u:
        for i in range(pairs[2]):
            split_total_sd(row, pairs[0] + i, pairs[1] + i)
    return u


@inline
def view_matrix(row: np.ndarray) -> np.ndarray:
    return carray(cast_to_pointer(row[0]), (row[1], row[2]), np.float64)


@inline
def view_3d_array(row: np.ndarray) -> np.ndarray:
    return carray(cast_to_pointer(row[0]), (row[1], row[2], row[3]), np.float64)


@inline
def view_integers(row: np.ndarray) -> np.ndarray:
    return carray(cast_to_pointer(row[0]), (row[1],), np.int64)


@inline
def unpack_table(address: Any) -> tuple[np.ndarray, ProcessConfig, Forest]:
    table = carray(address, (TABLE_ROWS, 7), np.int64)
    links = carray(cast_to_pointer(table[1, 0]), (table[1, 1], table[1, 2], table[1, 3]), np.uint32)
    return (
        table,
        ProcessConfig(table[0, 0], table[0, 1], table[0, 2]),
        Forest(links, view_3d_array(table[2]), view_integers(table[3])),
    )


@inline
def evaluate_posterior(data: Any, table: np.ndarray, position: Any, gradient: Any, value: Any) -> int:
    settings, value[0] = table[0], math.nan  # After an exception a C function returns 0, which means success.
    prior = Prior(view_matrix(table[4]), view_matrix(table[5]), settings[3], settings[4], settings[5])
    u, (diffusion_index, noise_index, pair_count) = carray(position, (table[4, 1],)).copy(), table[-1, :3]
    for i in range(pair_count):
        split_total_sd(u, diffusion_index + i, noise_index + i)
    p, dp, work = np.empty(prior.size), np.zeros(prior.size), allocate_prior_workspace(prior)
    total = apply_prior(prior, u, p, work)
    if settings[6]:
        total += compute_log_likelihood(data, p, dp)
    backpropagate_prior(prior, dp, work, carray(gradient, (u.size,)))
    value[0] = total
    for j in range(u.size):
        gradient[j] += work[j]
        total += gradient[j]
    for i in range(pair_count):
        correction = (gradient[diffusion_index + i] + gradient[noise_index + i]) / (
            1 + math.exp(2 * (u[diffusion_index + i] - u[noise_index + i]))
        )
        gradient[diffusion_index + i] += correction
        gradient[noise_index + i] -= correction
    return 0 if math.isfinite(total) else NOT_FINITE


def _copy_position(coordinate_count: int, output_count: int, position: Any, out: Any, address: Any) -> int:
    for j in range(coordinate_count):
        out[j] = position[j]
    return 0


@cache
def compile_scalar_posterior() -> Any:
    def log_posterior(coordinate_count: int, position: Any, gradient: Any, value: Any, address: Any) -> int:
        table, process, forest = unpack_table(address)
        return evaluate_posterior(
            LikelihoodData(process, forest, view_matrix(table[FIRST_EXTRA_ROW])), table, position, gradient, value
        )

    return callback(SIGNATURE, log_posterior)


record_position = callback(
    types.int64(types.uint64, types.uint64, DOUBLE_POINTER, DOUBLE_POINTER, types.voidptr), _copy_position
)
