"""The parser of a factor such as `log(mass)`. Its text selects from the tables below and is never executed."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.phylo import transforms
from ou_pymc.phylo.names import to_name

MAX_LENGTH = 4000
MAX_DEPTH = 100
MAX_DEGREE = 10

TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]++(?:_[0-9]++)*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?(?![\w.]))
    |(?P<name>[\w.]+|`[^`]+`)
    |(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<operator>\*\*|//|%in%|%%|[<>=!]=|\S)""",
    re.VERBOSE,
)
BOOLEANS = {"True": True, "TRUE": True, "False": False, "FALSE": False}
R_OPERATORS = {"^": "**", "%%": "%"}

_UFUNCS = {name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")}
ELEMENTWISE = _UFUNCS | {f"np.{name}": function for name, function in _UFUNCS.items()} | {"I": np.positive}
FUNCTION_NAMES = (*_UFUNCS, "I", "center", "scale", "poly", "C", "factor", "as.factor", "relevel", "Treatment")
ARITHMETIC: dict[type, Callable] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}
COMPARISONS: dict[type, Callable] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
LOGICAL: dict[type, Callable] = {ast.BitAnd: np.minimum, ast.BitOr: np.maximum, ast.Invert: partial(np.subtract, 1.0)}


@dataclass(frozen=True)
class Expression:
    """A `column`, the indicator of its `level`, or a `function` of `operands`. `text` is the normalized source.

    A stateful function takes the species' values of its operand as an additional first argument.
    """

    text: str
    column: str | None = None
    level: str | None = None
    function: Callable = field(default=np.positive, compare=False)
    operands: tuple[Expression, ...] = field(default=(), compare=False)
    is_stateful: bool = False
    is_boolean: bool = False

    def walk_nodes(self) -> Iterator[Expression]:
        yield self
        for operand in self.operands:
            yield from operand.walk_nodes()

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, as the user spelled them."""
        return sorted({node.column for node in self.walk_nodes() if node.column is not None})


class Factor(NamedTuple):
    """A numeric variable, or a categorical one whose levels are contrasted with `reference_level` or the first."""

    name: str
    expression: Expression
    is_categorical: bool = False
    reference_level: str | None = None


def quote_column(name: str) -> str:
    return name if name.isidentifier() and name not in BOOLEANS else f"`{name}`"


def require_length_limit(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise InputError(f"The predictor {text[:40]}... has {len(text):,} characters. The limit is {MAX_LENGTH:,}.")


def parse_expression(text: str) -> list[Factor]:
    """One factor, or one for each degree of a `poly`."""
    require_length_limit(text)
    try:
        factors = _build_factors(_parse_syntax(text))
        if not factors[0].expression.columns:
            raise SyntaxError("it has no column")
    except SyntaxError as error:
        raise InputError(
            f"The predictor {text} is invalid: {error.msg}. A term may have only columns, arithmetic and "
            f"{', '.join(FUNCTION_NAMES)}."
        ) from None
    return factors


def _parse_syntax(text: str) -> ast.expr:
    """Python's parser sees only operators and placeholders, so a column may be named `body.mass` or `class`."""
    tokens = {f"_{index}": token for index, token in enumerate(TOKEN.finditer(text))}
    parts = [R_OPERATORS.get(token[0], token[0]) if token["operator"] else key for key, token in tokens.items()]
    if unsupported := [part for part in parts if not re.fullmatch(r"_\d+|[-+*/%<>=!&|~,()\[\]]+", part)]:
        raise SyntaxError(f"{unsupported[0]!r} is not supported")
    try:
        root = ast.parse(" ".join(parts), mode="eval")
    except SyntaxError, RecursionError, MemoryError:  # The parser reports deep nesting as any of these.
        raise SyntaxError("it cannot be parsed") from None
    nodes: list[ast.AST] = [root]
    for _ in range(MAX_DEPTH):
        nodes = [child for node in nodes for child in ast.iter_child_nodes(node)]
    if nodes:
        raise SyntaxError(f"it is nested more than {MAX_DEPTH} levels deep")
    return _TokenRestorer(tokens).visit(root).body


@dataclass
class _TokenRestorer(ast.NodeTransformer):
    """Replaces each placeholder by its literal, or by its name with any backticks."""

    tokens: dict[str, re.Match]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        token = self.tokens[node.id]
        if token["number"]:
            return ast.Constant(int(token[0]) if token[0].replace("_", "").isdigit() else float(token[0]))
        if token["string"]:
            return ast.Constant(re.sub(r"\\(.)", r"\1", token[0][1:-1]))
        return ast.Constant(BOOLEANS[token[0]]) if token[0] in BOOLEANS else ast.Name(token[0])

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        return ast.keyword(node.arg and self.tokens[node.arg][0], self.visit(node.value))


def _bind_arguments(call: ast.Call, *names: str, **defaults: Any) -> list[ast.expr]:
    """The arguments of `call` for the required parameters `names`, then for the optional ones."""
    parameters = [*names, *defaults]
    arguments: dict[str | None, ast.expr] = dict(zip(parameters, call.args, strict=False))
    arguments |= {keyword.arg: keyword.value for keyword in call.keywords}
    if len(arguments) != len(call.args) + len(call.keywords) or not {*names} <= arguments.keys() <= {*parameters}:
        raise SyntaxError(f"{ast.unparse(call.func)} takes the arguments ({', '.join(parameters)})")
    return [arguments.get(name) or ast.Constant(defaults[name]) for name in parameters]


def _read_literal(node: ast.expr, *types: type) -> Any:
    """The value of an option, which must have one of these `types`."""
    value: Any = ...
    match node:
        case ast.Constant():
            value = node.value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as magnitude)):
            value = -magnitude
        case ast.Name("T" | "F" as abbreviation):
            value = abbreviation == "T"
    if type(value) not in types:
        raise SyntaxError(f"{ast.unparse(node)} must be a literal {' or '.join(kind.__name__ for kind in types)}")
    return value


def _read_level(node: ast.expr) -> str | None:
    match node:
        case ast.Constant(None):
            return None
        case ast.Call(ast.Name("Treatment")):
            return _read_level(*_bind_arguments(node, reference=None))
        case ast.Name("Treatment"):
            return None
    return to_name(_read_literal(node, str, int, float, bool))


def _build_factors(node: ast.expr) -> list[Factor]:
    match node:
        case ast.Call(ast.Name("poly")):
            return [Factor(column.text, column) for column in _build_polynomial(node)]
        case ast.Call(ast.Name("C")):
            variable, level = _bind_arguments(node, "data", contrasts=None)
        case ast.Call(ast.Name("relevel")):
            variable, level = _bind_arguments(node, "x", "ref")
        case ast.Call(ast.Name("factor" | "as.factor")):
            (variable,), level = _bind_arguments(node, "x"), ast.Constant(None)
        case _:
            expression = _build_expression(node)
            return [Factor(expression.text, expression)]
    inner, reference_level = _build_factors(variable)[0], _read_level(level)
    if inner.expression.column is None and not inner.expression.is_boolean:
        raise SyntaxError(f"the categorical variable {ast.unparse(variable)} must be a column or a comparison")
    return [Factor(ast.unparse(node), inner.expression, True, reference_level or inner.reference_level)]


def _build_polynomial(call: ast.Call) -> list[Expression]:
    variable, degree, raw = _bind_arguments(call, "x", degree=1, raw=False)
    max_degree, is_raw = _read_literal(degree, int), _read_literal(raw, bool)
    if not 1 <= max_degree <= MAX_DEGREE:
        raise SyntaxError(f"degree={max_degree} must be between 1 and {MAX_DEGREE}")
    function = transforms.compute_power if is_raw else transforms.compute_orthogonal_polynomial
    base = Expression(ast.unparse(call), operands=(_build_expression(variable),), is_stateful=not is_raw)
    return [
        replace(base, text=f"{base.text}[{power}]", function=partial(function, degree=power))
        for power in range(1, max_degree + 1)
    ]


def _build_expression(node: ast.expr) -> Expression:
    """The allowlist: any syntax that has no case here is rejected."""
    text = ast.unparse(node)

    def apply_function(function: Callable, *operands: ast.expr, **flags: Any) -> Expression:
        return Expression(text, function=function, operands=tuple(map(_build_expression, operands)), **flags)

    match node:
        case ast.Name(name):
            return Expression(text, column=name.strip("`"))
        case ast.Constant(int() | float() as value):
            return apply_function(partial(np.float64, value if value <= sys.float_info.max else np.inf))
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) if type(operator) in ARITHMETIC | LOGICAL:
            operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            if type(operator) in ARITHMETIC:
                return apply_function(ARITHMETIC[type(operator)], *operands)
            expression = apply_function(LOGICAL[type(operator)], *operands, is_boolean=True)
            if all(operand.is_boolean for operand in expression.operands):
                return expression
            raise SyntaxError("the operands of &, | and ~ must be comparisons in parentheses")
        case ast.Compare(ops=[_, _, *_]):
            raise SyntaxError("comparisons must be joined as in (a > 1) & (b > 1)")
        case ast.Compare(
            ast.Name(name), [ast.Eq() | ast.NotEq() as equality], [ast.Constant(str(level))]
        ) | ast.Compare(ast.Constant(str(level)), [ast.Eq() | ast.NotEq() as equality], [ast.Name(name)]):
            indicator = Expression(f"{name} == {level!r}", name.strip("`"), level)
            function = np.positive if isinstance(equality, ast.Eq) else LOGICAL[ast.Invert]
            return Expression(text, function=function, operands=(indicator,), is_boolean=True)
        case ast.Compare(left, [comparison], [right]):
            function = partial(transforms.compare_values, COMPARISONS[type(comparison)])
            return apply_function(function, left, right, is_boolean=True)
        case ast.Call(ast.Name("log")) if len(node.args) + len(node.keywords) > 1:
            return apply_function(transforms.compute_logarithm, *_bind_arguments(node, "x", "base"))
        case ast.Call(ast.Name(name)) if name in ELEMENTWISE:
            return apply_function(ELEMENTWISE[name], *_bind_arguments(node, "x"))
        case ast.Call(ast.Name("center")):
            function = partial(transforms.standardize_values, center=True, scale=False)
            return apply_function(function, *_bind_arguments(node, "x"), is_stateful=True)
        case ast.Call(ast.Name("scale")):
            variable, *options = _bind_arguments(node, "x", center=True, scale=True)
            center, scale = (_read_literal(option, bool) for option in options)
            function = partial(transforms.standardize_values, center=center, scale=scale)
            return apply_function(function, variable, is_stateful=True)
        case ast.Subscript(ast.Call(ast.Name("poly")) as call, ast.Constant(int(degree))):
            if 1 <= degree <= len(columns := _build_polynomial(call)):
                return columns[degree - 1]
    raise SyntaxError(f"{text} is not supported here")
