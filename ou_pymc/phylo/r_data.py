"""Trees and tables from R's .rds and .RData files.

`rdata` parses the file and evaluates nothing. Its converter is not used, since it drops the names of character
vectors and fails on some of the functions and models that a workspace holds.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.phylo.names import to_name
from ou_pymc.phylo.newick import ParsedTree, check_tip_count

EXPORT_TREE_HINT = 'In R, export the tree with ape::write.tree(tree, "tree.nwk").'
EXPORT_TABLE_HINT = 'In R, export the table with write.csv(table, "traits.csv").'


@dataclass
class RVector:
    """An atomic vector, with NaN or None for NA, or else a list of `RVector`. Any other R object is empty."""

    values: np.ndarray | list[RVector] = field(default_factory=list)
    attributes: dict[str, RVector] = field(default_factory=dict)

    def get_attribute(self, name: str) -> list[Any]:
        return list(self.attributes[name].values) if name in self.attributes else []

    def inherits(self, class_name: str) -> bool:
        return class_name in self.get_attribute("class")

    def get_items(self) -> list[tuple[str, Any]]:
        """Each element with its name, or with "" if it has none."""
        return list(zip(self.get_attribute("names") or [""] * len(self.values), self.values, strict=True))


def is_r_data(path: Path) -> bool:
    return path.suffix.lower() in (".rds", ".rda", ".rdata")


def read_r_trees(path: Path) -> list[ParsedTree]:
    """Every `phylo` object in the file, including those in a `multiPhylo` or another list."""
    try:
        trees = list(_find_trees(_parse_file(path), "", []))
    except InputError:
        raise
    except Exception as error:  # the parser raises many types for a damaged file
        raise InputError(f"the R data cannot be read ({error!r:.100}). {EXPORT_TREE_HINT}") from None
    if not trees:
        raise InputError(f"the R data have no object of class phylo or multiPhylo. {EXPORT_TREE_HINT}")
    return trees


def read_r_tables(path: Path) -> dict[str, pd.DataFrame]:
    """Every data frame, named vector and matrix with row or column names, by the name of its object."""
    try:
        tables = dict(_find_tables(_parse_file(path), ""))
    except Exception as error:  # the parser raises many types for a damaged file
        raise InputError(f"the R data cannot be read ({error!r:.100}). {EXPORT_TABLE_HINT}") from None
    if not tables:
        raise InputError(f"the R data have no data frame, named vector or matrix with names. {EXPORT_TABLE_HINT}")
    return tables


def _parse_file(path: Path) -> RVector:
    """The object of an .rds file, or the objects of a workspace as a named list."""
    from rdata.conversion import convert_char
    from rdata.parser import parse_data

    def convert_node(node: Any) -> RVector:
        vector = RVector()
        match node.info.type.name:
            case "LGL" | "INT" | "REAL":
                vector.values = np.ma.filled(node.value.astype(float), np.nan)
                if node.info.type.name == "LGL":  # as write.csv writes them
                    vector.values = np.array([{1: "TRUE", 0: "FALSE"}.get(x) for x in vector.values], object)
            case "STR":
                vector.values = np.array(list(map(decode_string, node.value)), object)
            case "VEC":
                vector.values = list(map(convert_node, node.value))
            case _:
                return vector
        vector.attributes = convert_pairs(node.attributes)
        return vector

    def convert_pairs(node: Any) -> dict[str, RVector]:
        pairs = {}
        while node is not None and node.info.type.name == "LIST":
            symbol = node.tag.referenced_object or node.tag
            value, node = node.value
            pairs[decode_string(symbol.value)] = convert_node(value)
        return pairs

    def decode_string(node: Any) -> Any:
        text = convert_char(node, default_encoding=parsed.extra.encoding or "utf-8")
        return text.decode("latin-1") if isinstance(text, bytes) else text

    with warnings.catch_warnings(action="ignore"):  # rdata warns of a suffix that does not match the content
        parsed = parse_data(path.read_bytes())
        if not (workspace := convert_pairs(parsed.object)):
            return convert_node(parsed.object)
    return RVector(list(workspace.values()), {"names": RVector(np.array(list(workspace), object))})


def _get_children(parent: RVector, path: str) -> Iterator[tuple[str, RVector]]:
    """The elements of a list with their paths, such as `geospiza$phy`. Fitted models are not searched."""
    containers = {"list", "multiPhylo", "multiSimmap", "comparative.data", "treedata"}
    if isinstance(parent.values, list) and containers.intersection(parent.get_attribute("class") or ["list"]):
        for number, (name, child) in enumerate(parent.get_items(), 1):
            yield f"{path}${name or number}" if path else name or str(number), child


def _find_trees(vector: RVector, name: str, shared_tips: list[str]) -> Iterator[ParsedTree]:
    if vector.inherits("phylo"):
        yield _convert_phylo(vector, name, shared_tips)
    for child_name, child in _get_children(vector, name):
        yield from _find_trees(child, child_name, vector.get_attribute("TipLabel"))


def _convert_phylo(phylo: RVector, name: str, shared_tips: list[str]) -> ParsedTree:
    """ape numbers the tips from 1, then the root, then the other nodes. Its edges may be in any order."""
    fields = {key: vector.values for key, vector in phylo.get_items()}
    tips = list(fields.get("tip.label", shared_tips))
    check_tip_count(len(tips))
    labels = dict(enumerate([*tips, *fields.get("node.label", [])], 1))
    parents, children = fields["edge"].astype(int).reshape(2, -1).tolist()
    edges_by_parent: dict[int, list[int]] = {}
    for edge, parent in enumerate(parents):
        edges_by_parent.setdefault(parent, []).append(edge)
    tree = ParsedTree(name or None, rooted=True if "root.edge" in fields else None)
    stack = [(len(tips) + 1, -1, -1)]
    while stack:
        number, parent, edge = stack.pop()
        node = tree.add_node(parent)
        tree.label[node] = "" if pd.isna(label := labels.get(number)) else to_name(label)
        if node and "edge.length" in fields:
            tree.length[node] = float(fields["edge.length"][edge])
        if node and "maps" in fields:  # `segments` run from the tip end, as in a SIMMAP file
            tree.segments[node] = fields["maps"][edge].get_items()[::-1]
        stack += [(children[child_edge], node, child_edge) for child_edge in reversed(edges_by_parent.pop(number, []))]
    if edges_by_parent or len(set(children)) < len(children):
        raise InputError("the edge matrix of the phylo object is not a tree. In R, run ape::checkValidPhylo(tree).")
    return tree


def _find_tables(vector: RVector, name: str) -> Iterator[tuple[str, pd.DataFrame]]:
    if vector.inherits("data.frame"):
        columns = [pair for header, column in vector.get_items() for pair in _convert_columns(column, header)]
        row_names = vector.get_attribute("row.names")
        row_names = [] if pd.isna(row_names[:1]).any() else row_names  # automatic row names are stored as c(NA, -n)
    else:
        dimnames = [list(names.values) for names in vector.get_attribute("dimnames")]
        row_names = dimnames[0] if dimnames else vector.get_attribute("names")
        header = "" if len(dimnames) == 2 else name.rpartition("$")[2] or "trait"
        columns = _convert_columns(vector, header) if row_names or dimnames else []
    if columns:
        table = pd.DataFrame({index: values for index, (_, values) in enumerate(columns)}, row_names or None)
        yield name, table.set_axis([header for header, _ in columns], axis=1)
    for child_name, child in _get_children(vector, name):
        yield from _find_tables(child, child_name)


def _convert_columns(vector: RVector, header: str) -> list[tuple[str, Any]]:
    """Convert a vector to one (header, values) pair, or a matrix to one per column. A list gives none."""
    values, shape = vector.values, vector.get_attribute("dim")
    if isinstance(values, list) or len(shape) > 2:
        return []
    if vector.inherits("factor"):
        levels = vector.get_attribute("levels")
        codes = np.nan_to_num(values).astype(int) - 1
        factor = pd.Categorical.from_codes(codes, [level or "NA" for level in levels], vector.inherits("ordered"))
        return [(header, factor.set_categories(list(filter(None, levels))))]
    if vector.inherits("integer64"):  # bit64 stores integers in the bytes of doubles
        integers = values.view(np.int64)
        values = np.where(integers == np.iinfo(np.int64).min, np.nan, integers)
    if len(shape) < 2 or (header and shape[1] == 1):
        return [(header, values)]
    dimnames, column_count = vector.get_attribute("dimnames"), int(shape[1])
    names = (dimnames and list(dimnames[1].values)) or map(str, range(1, column_count + 1))
    columns = zip(names, values.reshape(column_count, -1), strict=True)
    return [(f"{header}.{name}" if header else name, column) for name, column in columns]
