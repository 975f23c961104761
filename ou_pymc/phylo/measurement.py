"""Resolution and validation of measurement error columns."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.names import require_single_name

type ErrorColumns = str | int | Mapping[Any, str | int] | None
type ErrorSource = tuple[str, int]  # a column name and an exponent: 1 for standard errors, 2 for variances

ERROR_LABELS = {1: "standard error", 2: "error variance"}


def resolve_error_columns(
    resolve_column: Callable[[Any], str],
    trait: str,
    se: ErrorColumns,
    variance: ErrorColumns,
    previous_sources: Mapping[str, ErrorSource],
) -> tuple[dict[str, ErrorSource], ErrorSource | None]:
    """Return `previous_sources` updated from `se` and `variance`, and the error source of `trait`, or None.

    In a mapping, the key None denotes `trait`.
    """
    sources, new_sources = dict(previous_sources), dict[str, ErrorSource]()
    for power, argument in ((1, se), (2, variance)):
        for target, error_column in (
            argument.items() if isinstance(argument, Mapping) else [] if argument is None else [(None, argument)]
        ):
            if (name := trait if target is None else resolve_column(target)) in new_sources:
                raise InputError("The errors are given twice. Name either their se or their variance.")
            new_sources[name] = (
                resolve_column(require_single_name(error_column, f"column of {ERROR_LABELS[power]}s")),
                power,
            )
            sources |= {} if target is None else {name: new_sources[name]}
    return sources, (sources | new_sources).get(trait)


def validate_errors(errors: np.ndarray, values: np.ndarray, tips: Sequence[str], name: str, power: int) -> np.ndarray:
    """Validate `errors` and convert them to standard errors, with 0 where `values` is NaN."""
    errors = np.where(np.isnan(values), 0.0, errors)
    if invalid_tips := list(compress(tips, ~(errors >= 0))):
        raise InputError(
            f"The {ERROR_LABELS[power]} {name} is missing or negative for {format_list(invalid_tips)}. Give every "
            "species with a value an error: a typical one if it is unknown, or 0 if there is none."
        )
    return errors if power == 1 else np.sqrt(errors)
