"""The multivariate log posterior as the C callback that nutpie calls."""

from functools import cache
from typing import Any

import numpy as np
from numba import carray

from ou_pymc.compilation.decorators import callback, inline
from ou_pymc.kernels.posterior import (
    FIRST_EXTRA_ROW,
    SIGNATURE,
    cast_to_pointer,
    evaluate_posterior,
    unpack_table,
    view_integers,
    view_matrix,
)
from ou_pymc.kernels.traits.multivariate_likelihood import MultivariateData


@inline
def unpack_multivariate_data(address: Any, state: Any) -> tuple[MultivariateData, np.ndarray]:
    table, process, forest = unpack_table(address)
    fields = table[FIRST_EXTRA_ROW:]
    matrix_tape = carray(cast_to_pointer(fields[2, 0]), (fields[2, 1], fields[2, 2]), np.int64)
    return MultivariateData(
        process, forest, view_matrix(fields[0]), view_integers(fields[1]), matrix_tape, state
    ), table


@cache
def compile_multivariate_posterior(coupled: bool) -> Any:
    def eigenbasis_callback(dimension: int, position: Any, gradient: Any, value: Any, address: Any) -> int:
        return evaluate_posterior(*unpack_multivariate_data(address, None), position, gradient, value)

    def coupled_callback(dimension: int, position: Any, gradient: Any, value: Any, address: Any) -> int:
        return evaluate_posterior(
            *unpack_multivariate_data(address, view_integers(unpack_table(address)[0][FIRST_EXTRA_ROW + 3])),
            position,
            gradient,
            value,
        )

    return callback(SIGNATURE, coupled_callback if coupled else eigenbasis_callback)
