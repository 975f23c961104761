"""The OU covariance as a dense matrix."""

import math

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.scalar.process import compute_decay_derivative, compute_mean_decay


@kernel
def compute_covariance(
    alpha: float, depth: np.ndarray, splits: np.ndarray, stationary: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tips' covariance at sigma2 = 1, and its derivative in `alpha`.

    `splits[i]` is the depth of the MRCA of tips i and i + 1, so the MRCA depth of tips i < j is `min(splits[i:j])`.
    """
    matrix, derivative = np.empty((depth.size, depth.size)), np.empty((depth.size, depth.size))
    for i in range(depth.size):
        mrca_depth, variance, d_variance = np.inf, 0.0, 0.0
        for j in range(i, depth.size):
            if (split_depth := depth[i] if j == i else splits[j - 1]) < mrca_depth:
                mrca_depth, x = split_depth, 2 * alpha * split_depth
                if stationary:
                    variance, d_variance = 0.5 / alpha, -0.5 / (alpha * alpha)
                else:
                    variance = mrca_depth * compute_mean_decay(x)
                    d_variance = (
                        2 * mrca_depth * mrca_depth * compute_decay_derivative(x, math.exp(-x), compute_mean_decay(x))
                    )
            distance = depth[i] + depth[j] - 2 * mrca_depth
            decay = math.exp(-alpha * distance)
            matrix[i, j] = matrix[j, i] = variance * decay
            derivative[i, j] = derivative[j, i] = (d_variance - distance * variance) * decay
    return matrix, derivative
