"""The values of a formula's factors on a data set."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.expressions import TOKEN, Expression, Factor, parse_expression, quote_column
from ou_pymc.phylo.names import find_name_index
from ou_pymc.phylo.replicates import RowSelection

DIFFERENCE_STEP = 1e-4  # of the central difference in the delta method, in standard errors


def find_column_factor(data: Dataset, name: str) -> Factor:
    return Factor(name, Expression(quote_column(name), column=name), data.columns.is_categorical(name))


def parse_factors(data: Dataset, text: str) -> list[Factor]:
    """Parse `text` as a column name if such a column exists, and otherwise as an expression."""
    with suppress(InputError):
        return [find_column_factor(data, text)]
    if (token := TOKEN.fullmatch(text)) and token["name"]:
        return [find_column_factor(data, text.strip("`"))]
    return parse_expression(text)


class Evaluator:
    """Computes an expression for each row of the table, and averages the rows of each species."""

    def __init__(self, data: Dataset, expression: Expression) -> None:
        self.data, self.expression = data, expression
        leaves = {_get_key(data, node): node for node in expression.walk_nodes() if node.column is not None}
        self.rows = RowSelection.from_inputs(data, {key: _read_rows(data, leaf) for key, leaf in leaves.items()})
        self.samples: dict[Expression, np.ndarray] = {}
        self.values = self.compute_values({})  # The first pass stores the `samples` of stateful functions.

    def compute_values(self, overrides: Mapping[str, float | np.ndarray]) -> np.ndarray:
        """By tip, with `overrides` substituted for the columns or subexpressions that they name."""
        with np.errstate(all="ignore"):
            return self.rows.average_by_tip(self._evaluate_node(self.expression, {**self.rows.inputs, **overrides}))

    def _evaluate_node(self, node: Expression, inputs: Mapping[str, float | np.ndarray]) -> np.ndarray:
        if (key := _get_key(self.data, node)) in inputs:
            return np.full(self.rows.tips.size, inputs[key], float)
        operands = [self._evaluate_node(operand, inputs) for operand in node.operands]
        if not node.is_stateful:
            return np.full(self.rows.tips.size, node.function(*operands), float)
        if node not in self.samples:
            means = self.rows.average_by_tip(operands[0])
            self.samples[node] = means[np.isfinite(means)]
        with prefix_errors(node.text):
            return node.function(self.samples[node], *operands)

    def compute_errors(self) -> np.ndarray:
        """Standard errors by tip, by the delta method."""
        variance = np.zeros(self.values.size)
        for column in dict.fromkeys(map(self.data.column, self.expression.columns)):
            if (step := DIFFERENCE_STEP * self.data.get_errors(column)[self.rows.tips]).any():
                key = quote_column(column)
                upper, lower = (self.compute_values({key: self.rows.inputs[key] + shift}) for shift in (step, -step))
                with np.errstate(all="ignore"):
                    variance += ((upper - lower) / (2 * DIFFERENCE_STEP)) ** 2
        return np.sqrt(variance)

    def require_finite(self, values: np.ndarray) -> None:
        if (invalid := self.rows.has_rows & self.data.observed & ~np.isfinite(values)).any():
            raise InputError(
                f"{self.expression.text} is not a finite number for {format_list(self.data.table.index[invalid])}. "
                "Correct those values, or leave out the logarithm if the column is already logged."
            )


def _get_key(data: Dataset, node: Expression) -> str:
    """Identifies a subexpression, or a column under any spelling. Quotes distinguish the column `2` from the number."""
    return quote_column(data.column(node.column)) if node.column is not None and node.level is None else node.text


def _read_rows(data: Dataset, leaf: Expression) -> np.ndarray:
    """A column, or the indicator of one of its levels, for each of `data.columns.rows`."""
    assert leaf.column is not None
    if leaf.level is None:
        return data.read_numbers(data.column(leaf.column)).to_numpy()
    levels = data.columns.read_levels(leaf.column)
    code = find_name_index(leaf.level, list(levels.categories), f"level of {leaf.column}")
    return np.where(levels.isna(), np.nan, levels.codes == code)


def compute_numeric_factor(data: Dataset, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
    """A numeric factor's values by tip, with NaN for a missing value, and their standard errors."""
    evaluator = Evaluator(data, factor.expression)
    column = factor.expression.column
    values, errors = evaluator.values, evaluator.compute_errors() if column is None else data.get_errors(column)
    evaluator.require_finite(values + errors)
    is_finite = np.isfinite(values + errors)
    return np.where(is_finite, values, np.nan), np.where(is_finite, errors, 0.0)


def compute_levels(data: Dataset, factor: Factor) -> pd.Categorical:
    """A categorical factor's level by tip, missing unless all of the species' rows agree."""
    if factor.expression.column is not None:
        return data.columns.get_tip_levels(factor.expression.column)
    fractions = Evaluator(data, factor.expression).values
    return pd.Categorical.from_codes(np.select([fractions == 0, fractions == 1], [0, 1], -1), ["False", "True"])


def compute_with_overrides(
    data: Dataset, names: Sequence[str], values: np.ndarray, at: Mapping[str, float]
) -> np.ndarray:
    """The `values` of the factors `names`, recomputed with the columns or subexpressions in `at` held fixed."""
    expressions = [parse_factors(data, name)[0].expression for name in names]
    keys = [{_get_key(data, node) for node in expression.walk_nodes() if node.columns} for expression in expressions]
    candidates = sorted(set().union(*keys))
    overrides = {}
    for name, value in at.items():
        with suppress(InputError):
            if len(factors := parse_factors(data, str(name))) == 1:
                name = _get_key(data, factors[0].expression)
        overrides[candidates[find_name_index(name, candidates, "predictor")]] = float(value)
    values = values.copy()
    for row, expression, factor_keys in zip(values, expressions, keys, strict=True):
        if factor_keys & overrides.keys():
            evaluator = Evaluator(data, expression)
            evaluator.require_finite(result := evaluator.compute_values(overrides))
            row[:] = np.where(np.isfinite(result), result, result[np.isfinite(result)].mean())
    return values
