"""Dense matrix helpers, and a tape of matrix operations on one flat vector with its reverse-mode gradient."""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline, jit_reassociate, kernel

# A tape row (operation, i, j, k), where X and Y are the matrices at offsets i and j, sets the matrix at offset k to:
(
    PRODUCT,  # X Y
    SANDWICH,  # X Y X'
    INVERSE,  # of a lower triangular X
    COMPLEMENT,  # I - X
    EXP,  # of a symmetric X. EXP and LOGISTIC store the eigenvectors and eigenvalues of X after their result.
    LOGISTIC,
) = range(6)


@kernel
def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.dot(left, right)


@jit_reassociate
def compute_gram_matrix(rows: np.ndarray) -> np.ndarray:
    """Return `rows @ rows.T`."""
    out = np.empty((len(rows), len(rows)))
    for r in range(len(rows)):
        for c in range(r + 1):
            total = 0.0
            for k in range(rows.shape[1]):
                total += rows[r, k] * rows[c, k]
            out[r, c] = out[c, r] = total
    return out


@kernel
def transpose_matrix(matrix: np.ndarray) -> np.ndarray:
    out = np.empty((matrix.shape[1], matrix.shape[0]))
    for r in range(len(out)):
        for c in range(len(matrix)):
            out[r, c] = matrix[c, r]
    return out


@kernel
def compute_congruence(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return `outer @ inner @ outer.T`."""
    return multiply_matrices(multiply_matrices(outer, inner), transpose_matrix(outer))


@kernel
def add_scaled_matrix(source: np.ndarray, weight: float, target: np.ndarray) -> None:
    for r in range(source.shape[0]):
        for c in range(source.shape[1]):
            target[r, c] += weight * source[r, c]


@kernel
def compute_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor. A pivot that is negative or numerically zero gives a column of zeros."""
    factor = np.zeros(matrix.shape)
    for r in range(len(factor)):
        for c in range(r + 1):
            remainder = matrix[r, c]
            for k in range(c):
                remainder -= factor[r, k] * factor[c, k]
            if factor[c, c] > 0:
                factor[r, c] = remainder / factor[c, c]
            elif r == c and remainder > 1e-15 * matrix[r, r]:
                factor[r, r] = math.sqrt(remainder)
    return factor


@kernel
def invert_lower_triangular(lower: np.ndarray) -> np.ndarray:
    out = np.zeros(lower.shape)
    for r in range(len(out)):
        out[r, r] = 1.0
        for k in range(r):
            for c in range(k + 1):
                out[r, c] -= lower[r, k] * out[k, c]
        for c in range(r + 1):
            out[r, c] /= lower[r, r]
    return out


@kernel
def decompose_symmetric(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, and the eigenvectors as rows. Non-finite input gives NaN, where LAPACK would raise."""
    if not symmetric.sum() ** 2 < 1e200:
        return np.full(len(symmetric), np.nan), symmetric.copy()
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    return eigenvalues, eigenvectors.T


@inline
def view_square_matrix(q: np.ndarray, offset: int, d: int) -> np.ndarray:
    return q[offset : offset + d * d].reshape(d, d)


@inline
def evaluate_spectral_function(operation: int, x: float) -> tuple[float, float]:
    """Return the value and derivative of `operation` (EXP or LOGISTIC) at the eigenvalue `x`."""
    if operation == EXP:
        return math.exp(x), math.exp(x)
    value = 1 / (1 + math.exp(-x))
    return value, value / (1 + math.exp(x))


@kernel
def apply_matrix_tape(matrix_tape: np.ndarray, d: int, p: np.ndarray) -> np.ndarray:
    """Return a copy of `p` with the results of `matrix_tape`. Their entries in `p` must be zero."""
    q = p.copy()
    for row in range(len(matrix_tape)):
        operation, k = matrix_tape[row, 0], matrix_tape[row, 3]
        x, y, out = (
            view_square_matrix(q, matrix_tape[row, 1], d),
            view_square_matrix(q, matrix_tape[row, 2], d),
            view_square_matrix(q, k, d),
        )
        if operation == PRODUCT:
            add_scaled_matrix(multiply_matrices(x, y), 1.0, out)
        elif operation == SANDWICH:
            add_scaled_matrix(compute_congruence(x, y), 1.0, out)
        elif operation == INVERSE:
            add_scaled_matrix(invert_lower_triangular(x), 1.0, out)
        elif operation == COMPLEMENT:
            add_scaled_matrix(x, -1.0, out)
            for c in range(d):
                out[c, c] += 1
        else:
            (eigenvalues, eigenvectors), inner = decompose_symmetric(x), np.zeros((d, d))
            add_scaled_matrix(eigenvectors, 1.0, view_square_matrix(q, k + d * d, d))
            for c in range(d):
                q[k + 2 * d * d + c], inner[c, c] = (
                    eigenvalues[c],
                    evaluate_spectral_function(operation, eigenvalues[c])[0],
                )
            add_scaled_matrix(compute_congruence(transpose_matrix(eigenvectors), inner), 1.0, out)
    return q


@kernel
def backpropagate_matrix_tape(matrix_tape: np.ndarray, d: int, q: np.ndarray, dq: np.ndarray) -> None:
    """Propagate the gradient `dq` from the results of `matrix_tape` to its operands, in place."""
    for row in range(len(matrix_tape) - 1, -1, -1):
        operation, i, j, k = matrix_tape[row, 0], matrix_tape[row, 1], matrix_tape[row, 2], matrix_tape[row, 3]
        x, y, d_result, dx, dy = (
            view_square_matrix(q, i, d),
            view_square_matrix(q, j, d),
            view_square_matrix(dq, k, d),
            view_square_matrix(dq, i, d),
            view_square_matrix(dq, j, d),
        )
        if operation == PRODUCT:
            add_scaled_matrix(multiply_matrices(d_result, transpose_matrix(y)), 1.0, dx)
            add_scaled_matrix(multiply_matrices(transpose_matrix(x), d_result), 1.0, dy)
        elif operation == SANDWICH:  # Y and `d_result` are symmetric.
            partial_product = multiply_matrices(d_result, x)
            add_scaled_matrix(multiply_matrices(partial_product, y), 2.0, dx)
            add_scaled_matrix(multiply_matrices(transpose_matrix(x), partial_product), 1.0, dy)
        elif operation == INVERSE:
            inverse_transposed = transpose_matrix(view_square_matrix(q, k, d))
            add_scaled_matrix(
                multiply_matrices(inverse_transposed, multiply_matrices(d_result, inverse_transposed)), -1.0, dx
            )
        elif operation == COMPLEMENT:
            add_scaled_matrix(d_result, -1.0, dx)
        else:
            eigenvectors, eigenvalues = view_square_matrix(q, k + d * d, d), q[k + 2 * d * d :]
            inner, evaluations = (
                compute_congruence(eigenvectors, d_result),
                [evaluate_spectral_function(operation, eigenvalues[c]) for c in range(d)],
            )
            for r in range(d):
                for c in range(d):
                    eigenvalue_difference, value_difference = (
                        eigenvalues[r] - eigenvalues[c],
                        evaluations[r][0] - evaluations[c][0],
                    )
                    inner[r, c] *= (
                        value_difference / eigenvalue_difference
                        if abs(eigenvalue_difference) > 1e-5
                        else 0.5 * (evaluations[r][1] + evaluations[c][1])
                    )
            add_scaled_matrix(compute_congruence(transpose_matrix(eigenvectors), inner), 1.0, dx)


@kernel
def apply_matrix_tape_to_draws(matrix_tape: np.ndarray, d: int, draws: np.ndarray) -> np.ndarray:
    out = np.empty(draws.shape)
    for s in range(len(out)):
        for index, value in enumerate(apply_matrix_tape(matrix_tape, d, draws[s])):
            out[s, index] = value
    return out
