"""Branch transitions of dX = alpha (theta - X) dt + dW for any matrix alpha, and their reverse-mode gradient.

No eigendecomposition is used. A Taylor series gives E = I - exp(-alpha t) and V over a short time, and repeated
doubling extends them to the branch length. A regime's `series` has one pair of blocks (E, V) per power of the time,
with time scaled so that the norm of alpha is 1.
"""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, jit_no_refcount
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels.vector.blocks import State, clear_block, copy_block, multiply_blocks, transpose_block

TAYLOR_TERM_COUNT = 24  # sufficient for machine precision over one unit of scaled time
STATIONARY_TOLERANCE, MAX_DOUBLINGS = 1e-9, 100  # Stationarity is reached once every |A[r, c]| is below the tolerance.


@jit_no_refcount
def compute_taylor_series(state: State, alpha: np.ndarray, sigma2: np.ndarray, series: np.ndarray) -> float:
    """Fill one regime's `series` from its `alpha` and `sigma2`. Return the infinity norm of `alpha`."""
    d, norm, product = len(state), 1e-100, stack_block(state)
    for r in range(d):
        total = 0.0
        for c in range(d):
            total += abs(alpha[r, c])
        norm = max(norm, total)
    scaled_alpha = get_block(state, series, 0)
    for r in range(d):
        for c in range(d):
            scaled_alpha[r, c], series[1, r, c] = alpha[r, c] / norm, sigma2[r, c] / norm
    for k in range(1, TAYLOR_TERM_COUNT):
        reversion, covariance = get_block(state, series, 2 * k), get_block(state, series, 2 * k + 1)
        multiply_blocks(scaled_alpha, get_block(state, series, 2 * k - 2), reversion)
        multiply_blocks(scaled_alpha, get_block(state, series, 2 * k - 1), product)
        for r in range(d):
            for c in range(d):
                reversion[r, c], covariance[r, c] = -reversion[r, c], -product[r, c] - product[c, r]
    return norm


@jit_no_refcount
def backpropagate_taylor_series(state: State, series: np.ndarray, norm: float, d_series: np.ndarray) -> None:
    """Convert `d_series` to the derivatives in alpha and sigma2, which overwrite its first two blocks."""
    d, scaled_alpha_transposed, temporary, product, d_scaled_alpha = (
        len(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
    )
    transpose_block(get_block(state, series, 0), scaled_alpha_transposed)
    clear_block(d_scaled_alpha)
    for k in range(2 * TAYLOR_TERM_COUNT - 1, 1, -1):
        d_term, d_previous_term = get_block(state, d_series, k), get_block(state, d_series, k - 2)
        for r in range(d if k % 2 else 0):
            for c in range(r + 1):
                d_term[r, c] = d_term[c, r] = d_term[r, c] + d_term[c, r]
        transpose_block(get_block(state, series, k - 2), temporary)
        multiply_blocks(d_term, temporary, product)
        multiply_blocks(scaled_alpha_transposed, d_term, temporary)
        for r in range(d):
            for c in range(d):
                d_scaled_alpha[r, c] -= product[r, c]
                d_previous_term[r, c] -= temporary[r, c]
    for r in range(d):
        for c in range(d):
            d_series[0, r, c] = (d_series[0, r, c] + d_scaled_alpha[r, c]) / norm
        for c in range(r + 1):
            d_series[1, r, c] = d_series[1, c, r] = 0.5 * (d_series[1, r, c] + d_series[1, c, r]) / norm


@inline_no_refcount
def split_time(time: float) -> tuple[float, int, int]:
    """Return a base time of at most 1, the Taylor terms that it needs, and the doublings that extend it to `time`."""
    if time == np.inf:
        return 1.0, TAYLOR_TERM_COUNT, MAX_DOUBLINGS
    doubling_count = 0
    while time > 1 and doubling_count < MAX_DOUBLINGS:
        time, doubling_count = time / 2, doubling_count + 1
    return time, 6 if time < 1e-3 else 10 if time < 0.04 else 15 if time < 0.25 else TAYLOR_TERM_COUNT, doubling_count


@inline_no_refcount
def subtract_from_identity(reversion: np.ndarray, out: np.ndarray) -> float:
    """Write A = I - E to `out`, where E is `reversion`. Return the largest absolute entry of A."""
    largest = 0.0
    for r in range(len(out)):
        for c in range(len(out)):
            out[r, c] = (r == c) - reversion[r, c]
            largest = max(largest, abs(out[r, c]))
    return largest


@jit_no_refcount
def compute_matrix_transition(state: State, series: np.ndarray, time: float, intermediates: np.ndarray) -> int:
    """Compute E and V over `time`, which is in the scaled unit of `series` and may be infinite.

    `intermediates` receives a pair of blocks for the base time and for each doubling. Return the number of doublings
    performed, or -1 if `time` is infinite and there is no stationary distribution.
    """
    d, (base_time, term_count, doubling_count), power = len(state), split_time(time), 1.0
    reversion, covariance, transition_matrix, product, temporary = (
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
    )
    clear_block(reversion)
    clear_block(covariance)
    for k in range(term_count):
        power *= base_time / (k + 1)
        reversion_term, covariance_term = get_block(state, series, 2 * k), get_block(state, series, 2 * k + 1)
        for r in range(d):
            for c in range(d):
                reversion[r, c] += power * reversion_term[r, c]
                covariance[r, c] += power * covariance_term[r, c]
    for level in range(doubling_count + 1):
        copy_block(reversion, get_block(state, intermediates, 2 * level))
        copy_block(covariance, get_block(state, intermediates, 2 * level + 1))
        if level == doubling_count:
            break
        if subtract_from_identity(reversion, transition_matrix) < (
            STATIONARY_TOLERANCE if time == np.inf else STATIONARY_TOLERANCE**2
        ):
            return level
        multiply_blocks(transition_matrix, covariance, product)
        transpose_block(product, temporary)
        multiply_blocks(transition_matrix, temporary, product)
        multiply_blocks(transition_matrix, reversion, temporary)
        for r in range(d):
            for c in range(d):
                reversion[r, c] += temporary[r, c]
                covariance[r, c] += product[r, c]
    return doubling_count if math.isfinite(time) else -1


@jit_no_refcount
def add_transition_gradient(
    state: State,
    time: float,
    intermediates: np.ndarray,
    doubling_count: int,
    d_reversion: np.ndarray,
    d_covariance: np.ndarray,
    out: np.ndarray,
) -> None:
    """After `compute_matrix_transition`, add the derivatives in the series to `out`.

    `d_reversion` and `d_covariance` are the derivatives in E and V, and are overwritten.
    """
    d, (base_time, term_count, _), power = len(state), split_time(time), 1.0
    transition_matrix, transposed_matrix, first, second, third = (
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
    )
    for level in range(doubling_count - 1, -1, -1):
        subtract_from_identity(get_block(state, intermediates, 2 * level), transition_matrix)
        transpose_block(transition_matrix, transposed_matrix)
        multiply_blocks(d_reversion, transposed_matrix, first)
        multiply_blocks(transposed_matrix, d_reversion, second)
        multiply_blocks(d_covariance, transition_matrix, third)
        multiply_blocks(third, get_block(state, intermediates, 2 * level + 1), d_reversion)
        multiply_blocks(transposed_matrix, third, transition_matrix)
        for r in range(d):
            for c in range(d):
                d_reversion[r, c] = first[r, c] + second[r, c] - 2 * d_reversion[r, c]
                d_covariance[r, c] += transition_matrix[r, c]
    for k in range(term_count):
        power *= base_time / (k + 1)
        d_reversion_term, d_covariance_term = get_block(state, out, 2 * k), get_block(state, out, 2 * k + 1)
        for r in range(d):
            for c in range(d):
                d_reversion_term[r, c] += power * d_reversion[r, c]
                d_covariance_term[r, c] += power * d_covariance[r, c]
