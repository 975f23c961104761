"""A regression's log posterior as the C callback that nutpie calls."""

from functools import cache
from typing import Any

from ou_pymc.compilation.decorators import callback
from ou_pymc.kernels.posterior import (
    FIRST_EXTRA_ROW,
    SIGNATURE,
    evaluate_posterior,
    unpack_table,
    view_3d_array,
    view_integers,
    view_matrix,
)
from ou_pymc.kernels.regression.regression_likelihood import RegressionData
from ou_pymc.kernels.vector.blocks import State


@cache
def compile_regression_posterior(state: State) -> Any:
    def posterior_callback(dimension: int, position: Any, gradient: Any, value: Any, address: Any) -> int:
        table, process, forest = unpack_table(address)
        fields = table[FIRST_EXTRA_ROW:]
        arrays = (
            view_3d_array(fields[2]),
            view_integers(fields[3]),
            view_3d_array(fields[4]),
            view_matrix(fields[5]),
            fields[6, 0],
            view_matrix(fields[7]),
        )
        data = RegressionData(process, forest, view_matrix(fields[0]), state, *arrays)
        return evaluate_posterior(data, table, position, gradient, value)

    posterior_callback.__name__ = posterior_callback.__qualname__ = f"log_posterior_{len(state)}"  # The cache key.
    return callback(SIGNATURE, posterior_callback)
