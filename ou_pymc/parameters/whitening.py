"""Orthonormal bases of design columns, which make priors, ranks and least squares independent of their coding.

Each function takes `columns` of shape (column_count, species_count).
"""

import numpy as np

COLLINEARITY_TOLERANCE = 1e-8  # for a singular value of the standardized columns


def decompose_columns(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' sds, and the eigenvectors and square-rooted eigenvalues of their correlation matrix.

    A collinear direction gets the value 1, so that it is not amplified.
    """
    column_count, species_count = columns.shape
    centred = columns - columns.mean(1, keepdims=True)
    sds = np.sqrt(np.mean(centred**2, axis=1))
    sds[sds == 0] = 1.0
    standardized = centred / (sds[:, None] * np.sqrt(species_count))
    vectors, values, _ = np.linalg.svd(standardized, full_matrices=column_count > species_count)
    values = np.append(values, np.zeros(column_count - values.size))
    return sds, vectors, np.where(values > COLLINEARITY_TOLERANCE, values, 1.0)


def compute_whitening_matrix(columns: np.ndarray) -> np.ndarray:
    """`W` such that `W.T @ columns` has unit covariance, except in collinear directions."""
    sds, vectors, values = decompose_columns(columns)
    return (vectors / values) @ vectors.T / sds[:, None]


def compute_triangular_root(columns: np.ndarray) -> np.ndarray:
    """Lower triangular `T` with `T.T @ T` the columns' covariance.

    Independent normal priors on `T @ coefficients` are Zellner's g-prior. It depends on the span of the centred
    columns alone, and so not on the origin of a predictor in an interaction or power, nor on a reference level.
    """
    if len(columns) < 2:
        return np.diag(columns.std(1))
    sds, vectors, values = decompose_columns(columns)
    root = np.linalg.qr((vectors * values).T[:, ::-1], mode="r")[::-1, ::-1]
    return np.sign(np.diag(root))[:, None] * root * sds
