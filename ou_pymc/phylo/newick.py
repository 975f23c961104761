"""Parser and serializer for Newick with comments and SIMMAP branches, using flat lists.

DendroPy's reader is recursive, so it fails on deep trees, and it does not support SIMMAP.
"""

import math
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.phylo.text import COMMENT, MAX_TIPS, NUMBER, MaskedText

# The text up to the next structural delimiter. Commas inside SIMMAP braces are not delimiters.
_TOKEN = re.compile(r"((?:[^(),{]++|\{[^{}()]*+\})*+)([(),{]|$)")
_NODE = re.compile(r"('\d+'|[^':{}\n]*+)\s*+(?::\s*+(?:\{([^{}]*+)\}|(\S*+)))?")
_SPELLING_PREFIX = "&spelling "


@dataclass
class ParsedTree:
    """One parsed, unvalidated tree, with nodes in preorder. A missing branch length is None.

    `rooted` is the file's rooting flag, or None. `spelling` maps names sanitized on export to their originals.
    """

    name: str | None = None
    rooted: bool | None = None
    parent: list[int] = field(default_factory=list)
    label: list[str] = field(default_factory=list)
    length: list[float | None] = field(default_factory=list)
    comments: dict[int, list[str]] = field(default_factory=dict)
    segments: dict[int, list[tuple[str, float]]] = field(default_factory=dict)
    spelling: dict[str, str] = field(default_factory=dict)

    def restore_spelling(self) -> None:
        if original_names := self.spelling:
            self.label = [original_names.get(label, label) for label in self.label]
            for segments in self.segments.values():
                segments[:] = [(original_names.get(state, state), time) for state, time in segments]

    def add_node(self, parent: int) -> int:
        self.parent.append(parent)
        self.label.append("")
        self.length.append(None)
        return len(self.parent) - 1


def parse_newick(text: str, source: MaskedText, name: str | None = None) -> ParsedTree:
    """Parse one tree. `text` is the substring of `source.text` before the tree's semicolon."""
    start_index = text.find("(")
    if start_index < 0 or COMMENT.sub("", text[:start_index]).strip():
        raise InputError(
            f"expected a tree that begins with '(' but found {source.restore(text).strip()[:40]!r}. "
            "Give a Newick, NEXUS or SIMMAP file."
        )
    if text.count(",") >= MAX_TIPS:
        check_tip_count(re.sub(r"\{[^{}]*+\}", "", text).count(",") + 1)
    tree = ParsedTree(name)
    for flag in map(str.strip, source.comments(text[:start_index])):
        if flag.upper() in ("&R", "&U"):
            tree.rooted = flag.upper() == "&R"
        elif flag.startswith(_SPELLING_PREFIX):
            pairs = (pair.partition("=") for pair in flag.removeprefix(_SPELLING_PREFIX).split(","))
            tree.spelling = {sanitized: urllib.parse.unquote(original) for sanitized, _, original in pairs}
    node, is_new_node = tree.add_node(-1), True
    for match in _TOKEN.finditer(text, start_index):
        token, delimiter = match.groups()
        if delimiter == "(" and is_new_node and not (token and COMMENT.sub("", token).strip()):
            node = tree.add_node(node)
            continue
        if delimiter in ("(", "{") or (node == 0) != (delimiter == ""):
            raise InputError(
                f"the brackets do not balance, or a comma or semicolon is missing, near "
                f"{source.restore(token).strip()[-40:] + delimiter!r}. Export the tree again."
            )
        _parse_node(tree, node, token, source)
        if not delimiter:
            break
        is_new_node = delimiter == ","
        node = tree.add_node(tree.parent[node]) if is_new_node else tree.parent[node]
    return tree


def check_tip_count(tip_count: int) -> None:
    if tip_count > MAX_TIPS:
        raise InputError(f"the tree has more than the limit of {MAX_TIPS:,} tips. Analyse it clade by clade.")


def _parse_node(tree: ParsedTree, node: int, token: str, source: MaskedText) -> None:
    """Parse the label, comments and branch length or SIMMAP history of `node` from `token` into `tree`."""
    if "[" in token:
        tree.comments[node] = source.comments(token)
        token = COMMENT.sub(" ", token)
    match = _NODE.fullmatch(token.strip())
    if not match:
        raise InputError(
            f"cannot read {source.restore(token).strip()[:60]!r} as a name and a branch length. "
            "Look for a missing comma, and put names with punctuation in single quotes."
        )
    label, history, length = match.groups()
    label = tree.label[node] = source.unquote_token(label.rstrip())
    if history is not None:
        pairs = [segment.partition(",") for segment in history.split(":")]
        segments = [
            (source.unquote_token(state.strip()), parse_branch_length(time.strip(), label)) for state, _, time in pairs
        ]
        if not all(state and time >= 0 for state, time in segments):
            raise InputError(
                f"the history {{{source.restore(history)[:60]}}} needs a regime and a length of zero or "
                "more in every segment. Export the painting again."
            )
        tree.segments[node] = segments
        tree.length[node] = sum(time for _, time in segments)
    elif length:
        tree.length[node] = parse_branch_length(length, label)


def parse_branch_length(text: str, label: str) -> float:
    if NUMBER.fullmatch(text):
        return float(text)
    if text == "NA":
        return math.nan
    location = f" above {label}" if label else ""
    raise InputError(f"the branch length {text[:40]!r}{location} is not a number. Correct it in the file.")


def get_annotation(comments: Sequence[str], key: str) -> str | None:
    """Return the value of `key` in comments such as `&rate=1,regime="forest"`, or None."""
    for comment in comments:
        if comment.startswith("&"):
            for name, value in re.findall(r'[&,:]\s*([^&,:=]+)=\s*("[^"]*"|\{[^}]*\}|[^,:]*)', comment):
                if name.strip() == key:
                    return value.strip().strip("\"'")
    return None


def format_annotation(values: Mapping[str, object]) -> str:
    """Format `values` as a FigTree annotation, omitting None and NaN."""
    pairs = [
        f"{re.sub(r'[^\w.%!]', '_', key)}={_format_value(value)}"
        for key, value in values.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    ]
    return f"[&{','.join(pairs)}]" if pairs else ""


def format_spelling_comment(spelling: Mapping[str, str]) -> str:
    """Format a comment with the originals of sanitized (not merely quoted) names, for `parse_newick` to restore."""
    pairs = [
        f"{sanitized}={urllib.parse.quote(name, safe='')}"
        for name, sanitized in spelling.items()
        if sanitized != name and not sanitized.startswith("'")
    ]
    return f"[{_SPELLING_PREFIX}{','.join(pairs)}]" if pairs else ""


def _format_value(value: object) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(_format_value, value)) + "}"
    if isinstance(value, int | float):
        return str(value)
    # These characters cannot be escaped in a comment, and ape interprets ' and ; even inside comments.
    quotes = "\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
    return '"' + str(value).translate(str.maketrans("[];\n\r\"'", "(),  " + quotes)) + '"'


def format_newick(parent: Sequence[int], node_texts: Sequence[str]) -> str:
    """Serialize a tree to Newick from each node's `parent` index and text, both in preorder."""
    parts: list[str] = []
    for node, next_parent in enumerate([*parent[1:], -1]):
        if next_parent == node:
            parts.append("(")
            continue
        parts.append(node_texts[node])
        while parent[node] != next_parent:
            node = parent[node]
            parts.append(")" + node_texts[node])
        parts.append("," if node else ";")
    return "".join(parts)
