"""User-facing messages on how a data set was read and matched to the tree."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ou_pymc.display import format_list
from ou_pymc.phylo.cells import MISSING_CODES
from ou_pymc.phylo.names import normalize_name, suggest_names
from ou_pymc.phylo.states import MAX_STATES, normalize_state_code

if TYPE_CHECKING:
    from ou_pymc.phylo.dataset import Dataset

MAX_LISTED = 10


def describe_name_matching(data: "Dataset") -> Iterator[str]:
    dropped = set(data.dropped)
    missing = [tip for tip in data.missing if tip not in dropped]
    normalized_matches = [f"{name!r} as {tip}" for name, tip in data.respelled.items()]
    for heading, names, attribute in [
        ("Matched apart from case, blanks, underscores or a suffix", normalized_matches, "respelled"),
        ("Not in the tree, and so left out", data.left_out, "left_out"),
        ("In the tree without a value, and so integrated out", missing, "missing"),
        ("Dropped on request", data.dropped, "dropped"),
        ("Sampled ancestors, each taken as a tip at distance zero from its node", data.ancestors, "ancestors"),
    ]:
        if names:
            overflow_hint = f"; all are in data.{attribute}" if len(names) > MAX_LISTED else ""
            yield f"{heading} ({len(names):,}): {format_list(names, MAX_LISTED)}{overflow_hint}."
    yield from (f"Is {name!r} the tree's {tip}?" for name, tip in suggest_names(data.left_out, missing))
    labels = set(map(normalize_name, data.tree.inner_labels)) if data.left_out else set()
    if clades := [name for name in data.left_out if normalize_name(name) in labels]:
        yield (
            f"The tree has {format_list(clades)} as the label of a clade. Only a node with one child can have a value."
        )


def describe_values(data: "Dataset") -> Iterator[str]:
    if data.coded:
        codes = [
            f"{code:g}" for code in MISSING_CODES if any(code in column_codes for column_codes in data.coded.values())
        ]
        columns = sorted(data.coded, key=lambda name: name != data.trait)
        yield (
            f"{' or '.join(codes)} was read as a missing value in "
            f"{format_list(columns, MAX_LISTED)}; missing=[] keeps it."
        )
    for code in MISSING_CODES:
        if species := [data.tree.tips[tip] for tip in (data.values == code).nonzero()[0]]:
            yield f"{code:g} was read as a measurement in {format_list(species)}; missing=[{code:g}] makes it missing."
    if data.log and data.se.any():
        yield "Standard errors were put on the log scale by the delta method, as se / value."
    if data.counts is not None:
        yield f"Values are species' means of {data.counts.sum():,} measurements in all."


def describe_tree(data: "Dataset") -> Iterator[str]:
    if not data.tree.is_dated:
        yield "The tips are not level, so the tree may not be dated. Its root and lengths are used as written."
    labels = frozenset(normalize_name(normalize_state_code(label)) for label in set(data.tree.inner_labels) if label)
    if 0 < len(labels) <= MAX_STATES:
        columns = [
            states.column for states in data.columns_with(labels) if labels <= set(map(normalize_name, states.names))
        ]
        if columns:
            yield (
                f"The inner nodes are labelled with the regimes of {format_list(columns)}. Naming the column "
                "reconstructs "
                'them afresh; data.paint(column, nodes="labels") keeps them.'
            )
