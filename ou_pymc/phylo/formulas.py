"""Formula terms as products of numeric factors and dummy variables.

formulaic expands the operators and chooses a full-rank coding. It evaluates what it is given, so it receives only
generated aliases such as `f0`, and no text from the user.
"""

import re
from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.expressions import TOKEN, Factor, parse_expression, require_length_limit
from ou_pymc.phylo.factors import compute_levels, compute_numeric_factor, find_column_factor, parse_factors
from ou_pymc.phylo.names import find_name_index

OPERATORS = {"+", "-", "*", "/", ":", "**", "^", "%in%", "(", ")", "~"}
MAX_TOKENS = 500
MAX_PRODUCTS = 5000  # in the expansion of an operator, before duplicates are removed
MAX_ORDER = 6  # of an interaction
MAX_COLUMNS = 1000

type Term = tuple[Factor, ...]


class Design(NamedTuple):
    labels: list[str]
    dummies: np.ndarray  # (columns, tips)
    uses: list[list[Factor]]  # each column's numeric factors
    groups: list[str]  # each tip's categories


def parse_terms(data: Dataset, text: str) -> list[Term]:
    """Parse `text` as a column name if such a column exists, and otherwise as a formula's right-hand side."""
    try:
        return [(find_column_factor(data, text),)]
    except InputError as unknown_column:
        require_length_limit(text)
        try:
            source, aliases = _alias_factors(data, text)
            _count_products(DefaultFormulaParser().get_ast(source), text)
            formula = Formula(source)
        except FormulaicError, SyntaxError, TypeError:  # formulaic raises TypeError for an empty operand of "/".
            raise unknown_column from None
    names = [[factor.expr for factor in term.factors] for term in formula] if isinstance(formula, SimpleFormula) else []
    if len(names) < 2 or names[0] != ["1"] or not set().union(*names[1:]) <= aliases.keys():
        raise InputError(f"{text!r} is no predictor. Give terms such as 'log(mass)', with no response or intercept.")
    terms = [[aliases[name] for name in term] for term in names[1:]]
    _require_size_limits([list(map(len, term)) for term in terms])
    return [factors for term in terms for factors in product(*term)]


def _alias_factors(data: Dataset, text: str) -> tuple[str, dict[str, list[Factor]]]:
    """The formula with only operators, integers and aliases, and the factors that each alias stands for."""
    parts, aliases, position = list[str](), dict[tuple[Factor, ...], str](), 0
    while token := TOKEN.search(text, position):
        position = token.end()
        if len(parts) == MAX_TOKENS:
            raise InputError(f"The predictor {text[:40]}... has more than {MAX_TOKENS} factors and operators.")
        if token[0] in OPERATORS or re.fullmatch("0|[1-9][0-9]*", token[0]):
            parts.append(token[0])
            continue
        if token[0] == "{":
            position = _find_closing_bracket(text, token.start(), "{}")
            factors = parse_factors(data, text[token.end() : position - 1].strip())
        elif token["name"] and not re.match(r"\s*[\w`]|\s+\(", text[position:]):
            position = _find_closing_bracket(text, position, "()") if text.startswith("(", position) else position
            factors = parse_factors(data, text[token.start() : position])
        else:
            raise SyntaxError(f"Unexpected token {token[0]!r}.")
        parts.append(aliases.setdefault(tuple(factors), f"f{len(aliases)}"))
    return " ".join(parts), {alias: list(factors) for factors, alias in aliases.items()}


def _find_closing_bracket(text: str, start: int, brackets: str) -> int:
    """The index after the bracket that closes the one at `start`."""
    depth = 0
    for token in TOKEN.finditer(text, start):
        depth += (token[0] == brackets[0]) - (token[0] == brackets[1])
        if depth == 0:
            return token.end()
    raise SyntaxError(f"Unclosed {brackets[0]!r}.")


def _count_products(node: Any, text: str) -> int:
    """An upper bound on the terms that formulaic would generate from a syntax tree. Raises if that is too many."""
    if not isinstance(node, ASTNode):
        return 1
    counts = [_count_products(argument, text) for argument in node.args]
    match node.operator.symbol:
        case "**" | "^":
            if counts[0] == 1 or str(node.args[1]) not in map(str, range(1, MAX_ORDER + 1)):
                raise InputError(
                    f"In {text}, the exponent gives the interactions of a sum up to an order from 1 to {MAX_ORDER}, "
                    "as in (a + b + c)^2. For a power, write I(x^2)."
                )
            count = counts[0] ** int(str(node.args[1]))
        case "*":
            count = sum(counts) + prod(counts)
        case ":":
            count = prod(counts)
        case _:
            count = sum(counts)
    if count > MAX_PRODUCTS:
        raise InputError(f"The predictor {text} expands to more than {MAX_PRODUCTS:,} products. List fewer terms.")
    return count


def _require_size_limits(widths: list[list[int]]) -> None:
    """`widths` has, for each term, the column count of each factor."""
    order, column_count = max(map(len, widths), default=0), sum(map(prod, widths))
    if order > MAX_ORDER or column_count > MAX_COLUMNS:
        raise InputError(
            f"The predictors have up to {column_count:,} columns and interactions of order {order}. The limits are "
            f"{MAX_COLUMNS:,} and {MAX_ORDER}."
        )


def build_design(data: Dataset, terms: Sequence[Term]) -> Design:
    """Build the design matrix without its intercept. Only levels of species with a trait value are used."""
    factors = list(dict.fromkeys(factor for term in terms for factor in term))
    levels = {factor: _select_levels(data, factor) for factor in factors if factor.is_categorical}
    _require_size_limits([[len(levels[f].categories) if f in levels else 1 for f in term] for term in terms])
    has_levels = np.all([np.ones(data.tree.num_tips, bool), *(column.notna() for column in levels.values())], axis=0)
    frame, aliases = pd.DataFrame(index=range(has_levels.sum())), {}
    for index, factor in enumerate(factors):
        frame[f"f{index}"], aliases[factor] = levels[factor].codes[has_levels] if factor in levels else 1.0, f"f{index}"
        if factor in levels:
            names, reference = list(levels[factor].categories), factor.reference_level
            code = 0 if reference is None else find_name_index(reference, names, f"level of {factor.expression.text}")
            aliases[factor] = f"C(f{index}, Treatment({code}), levels={list(range(len(names)))})"
    source = " + ".join(["1", *(":".join(aliases[factor] for factor in term) for term in terms)])
    matrix = Formula(source).get_model_matrix(frame, context={}).iloc[:, 1:]
    labels, numeric_factors = [], []
    for column in matrix.columns:
        parts = [(factors[int(i)], code) for i, code in re.findall(r"f(\d+)(?:[^:]*\)\[(?:T\.)?(\d+)\])?", column)]
        labels.append(":".join(f"{f.name}[{levels[f].categories[int(code)]}]" if code else f.name for f, code in parts))
        numeric_factors.append(_combine_within_rows(data, [factor for factor, code in parts if not code]))
    dummies = np.full((len(labels), has_levels.size), np.nan)
    dummies[:, has_levels] = matrix.to_numpy(float).T
    by_variable = {f.expression.text: pd.Series(column, dtype=object).fillna("") for f, column in levels.items()}
    groups = [", ".join(row) for row in zip(*by_variable.values(), strict=True)] or [""] * has_levels.size
    return Design(labels, dummies, numeric_factors, groups)


def _select_levels(data: Dataset, factor: Factor) -> pd.Categorical:
    """A factor's level by tip, among the levels of the species with a trait value."""
    levels, name = compute_levels(data, factor), factor.expression.column or factor.name
    if (is_missing := levels.isna() & data.observed).any():
        raise InputError(
            f"The predictor {name} has no single category for {format_list(data.table.index[is_missing])}. Fill it in, "
            "or make it the regimes, whose missing states are sampled."
        )
    levels = levels.set_categories(levels[data.observed].remove_unused_categories().categories)
    if len(levels.categories) < 2:
        raise InputError(f"The predictor {name} is the same for every species. Leave it out.")
    return levels


def _combine_within_rows(data: Dataset, factors: list[Factor]) -> list[Factor]:
    """With replicates, factors that covary within a species become one: their product is averaged over its rows."""
    if data.records is None or len(factors) < 2:
        return factors
    combined = parse_expression(f"I({' * '.join(f'({factor.expression.text})' for factor in factors)})")
    mean_of_products, *means = (compute_numeric_factor(data, factor)[0] for factor in [*combined, *factors])
    return factors if np.allclose(mean_of_products, np.prod(means, axis=0), 1e-12, 0, equal_nan=True) else combined
