"""Joining trees and tables by species name."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.phylo.cells import ParsedColumn, ParseOptions
from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.measurement import ErrorColumns
from ou_pymc.phylo.names import (
    find_duplicates,
    match_names,
    normalize_name,
    require_single_name,
    select_by_title,
    strip_replicate_number,
    strip_taxonomy,
    suggest_names,
)
from ou_pymc.phylo.read import as_tree, read_tree
from ou_pymc.phylo.tables import Table, as_frame, as_table, flatten_label
from ou_pymc.phylo.text import NUMBER, is_path
from ou_pymc.phylo.tree import Tree


def load(
    tree: Any,
    traits: Any,
    trait: str | int | Sequence[str | int] | None = None,
    *,
    se: ErrorColumns = None,
    variance: ErrorColumns = None,
    log: Any = False,
    replicates: bool = False,
    clade: str | None = None,
    species: str | None = None,
    sheet: str | None = None,
    missing: Any = None,
    decimal: str | None = None,
    rooted: bool = False,
) -> Dataset:
    """Load one or more traits on a tree, matched by species name. Print the result to see what did not match.

    Parameters
    ----------
    tree
        A path, a `Tree` or a DendroPy tree, or a list of them for a sample of trees.
    traits
        A path (CSV, TSV, xlsx, NEXUS, .rds or .RData), DataFrame or Series, or a list of them to be joined.
        The species may be the rows or the columns.
    trait
        The trait's column. NEXUS columns count from 1. It may be left out if only one column holds numbers.
        A list names several, each with its own missing values.
    se, variance
        The column of the trait's standard errors, or else of their squares. Or `{column: its errors}`, for the
        traits and for any predictors, whose slopes are then not attenuated.
    log
        Analyse the natural logarithm. Errors are given on the original scale. Of several traits, it may name those to
        log.
    replicates
        Rows are individuals, from which the variance within species is estimated. They may be numbered, as in
        `Mus_musculus_2`.
    clade
        The name of the tree and of the data block, in files that hold several, or their number from 1.
    species, sheet
        The column of species' names, if it is not detected, and the sheet of a workbook or the table
        of an R workspace.
    missing
        The numbers or strings that denote a missing value, besides NA and its variants; `[]` if there are none.
        By default -999, -9999 and -99999 do, in a column whose measurements are far from them.
    decimal
        The decimal mark, "." or ",", for a column in which `1,310` is ambiguous.
    rooted
        Take the root as written even if the tree seems to be unrooted.

    Returns
    -------
    Dataset
    """
    data, tables = join_tables(
        tree,
        traits,
        replicates=replicates,
        clade=clade,
        species=species,
        sheet=sheet,
        missing=missing,
        decimal=decimal,
        rooted=rooted,
    )
    tuple_labels = _get_tuple_labels(traits)
    trait, se, variance, log = (_flatten_labels(argument, tuple_labels) for argument in (trait, se, variance, log))
    if trait is None:
        trait = _infer_trait_column(data, tables, variance if se is None else se)
    return data.with_trait(trait, se, log, variance=variance)


def join_tables(
    tree: Any,
    traits: Any,
    *,
    replicates: bool = False,
    clade: str | None = None,
    species: str | None = None,
    sheet: str | None = None,
    missing: Any = None,
    decimal: str | None = None,
    rooted: bool = False,
) -> tuple[Dataset, list[Table]]:
    """Return the data set of `load` before a trait is selected, and its source tables."""
    conventions = ParseOptions.from_arguments(missing, decimal)
    clade = None if clade is None else require_single_name(clade, "clade")
    trees = _resolve_trees(tree, clade, rooted)
    sources = list(traits) if isinstance(traits, list | tuple) else [traits]
    if not sources:
        raise InputError("The list of tables is empty. Give a path, a DataFrame or a Series.")
    names = [*trees[0].tips, *trees[0].named_ancestors]
    normalized_names = {*map(normalize_name, names), *map(strip_taxonomy, names)}
    read_source = partial(
        as_table, species=_flatten_labels(species, _get_tuple_labels(traits)), sheet=sheet, clade=clade
    )
    tables = [
        _read_samples(partial(read_source, source, f"table{i}"), normalized_names)
        for i, source in enumerate(sources, 1)
    ]
    titles = {normalize_name(title) for title in [trees[0].name, *(table.title for table in tables)] if title}
    if clade is not None and normalize_name(clade) not in titles:
        raise InputError(
            f"No tree or data block is called {clade}. To analyse part of a tree, load tree.subtree(names)."
        )
    sample = _unify_tip_names(_add_sampled_ancestors(trees, tables))
    data = _build_dataset(sample, tables, sources, conventions, replicates)
    if sample[0].num_tips > trees[0].num_tips:
        data = replace(data, ancestors=tuple(tip for tip in sample[0].tips if tip in trees[0].named_ancestors))
    return data, tables


def _get_tuple_labels(traits: Any) -> list[tuple]:
    """The column labels of the DataFrames whose columns have several levels."""
    sources = traits if isinstance(traits, list | tuple) else [traits]
    frames = (source for source in sources if isinstance(source, pd.DataFrame))
    return [label for frame in frames if frame.columns.nlevels > 1 for label in frame.columns]


def _flatten_labels(argument: Any, labels: list[tuple]) -> Any:
    """`argument` with each of `labels` replaced by its header. Any other tuple still lists several columns."""
    if not labels:
        return argument
    if isinstance(argument, tuple) and argument in labels:
        return flatten_label(argument)
    if isinstance(argument, Mapping):
        return {_flatten_labels(key, labels): _flatten_labels(value, labels) for key, value in argument.items()}
    if isinstance(argument, list | tuple | pd.Index):
        return [_flatten_labels(item, labels) for item in argument]
    return argument


def _read_samples(read_source: Callable[[set[str]], Table], tips: set[str]) -> Table:
    """A table that names no tip is read again if its headers are numbered samples of `tips`."""
    table = read_source(tips)
    if any(normalize_name(name) in tips for name in table.species):
        return table
    samples = {normalize_name(name) for name in table.headers if normalize_name(strip_replicate_number(name)) in tips}
    return read_source(tips | samples) if samples else table


def _build_dataset(
    trees: tuple[Tree, ...], tables: list[Table], sources: list[Any], conventions: ParseOptions, replicates: bool
) -> Dataset:
    """Build a `Dataset` with the rows of `tables` aligned to the tips, and no trait selected."""
    tips, aliases = trees[0].tips, _name_columns(tables)
    frames, left_out = [], []
    respelled: dict[str, str] = {}
    columns: dict[str, ParsedColumn] = {}
    for source, table in zip(sources, tables, strict=True):
        with prefix_errors(source if is_path(source) else table.name):
            tip_indices = _match_rows_to_tips(table.species, tips, replicates)
        rows = list(zip(table.species, tip_indices.tolist(), strict=True))
        respelled |= {name: tips[tip] for name, tip in rows if tip >= 0 and name != tips[tip]}
        left_out += [name for name, tip in rows if tip < 0]
        table_columns = table.read(np.flatnonzero(tip_indices >= 0).tolist(), conventions)
        frames.append(as_frame(table_columns, [tips[tip] for _, tip in rows if tip >= 0]))
        columns |= table_columns
    missing_values = np.full(len(tips), np.nan)
    return Dataset(
        trees,
        pd.concat([_aggregate_by_species(frame).reindex(tips) for frame in frames], axis=1),
        "",
        missing_values,
        missing_values,
        records=pd.concat(frames) if replicates else None,
        aliases=aliases,
        respelled=respelled,
        left_out=tuple(dict.fromkeys(left_out)),
        coded={name: column.coded for name, column in columns.items() if column.coded},
        doubts={name: column.ambiguity for name, column in columns.items() if column.ambiguity},
    )


def _resolve_trees(source: Any, clade: str | None, rooted: bool) -> list[Tree]:
    if is_path(source):
        return [read_tree(source, clade, rooted=rooted)]
    is_collection = isinstance(source, list | tuple) or hasattr(source, "new_tree")  # DendroPy's TreeList
    trees = [as_tree(tree, rooted) for tree in (source if is_collection else [source])]
    if not trees:
        raise InputError("The list of trees is empty. Give at least one tree.")
    if clade is not None and len(trees) > 1:
        index, name = select_by_title(clade, [tree.name for tree in trees], "tree")
        return [trees[index] if name == trees[index].name else replace(trees[index], name=name)]
    return trees


def _add_sampled_ancestors(trees: list[Tree], tables: list[Table]) -> list[Tree]:
    """A named node with one child becomes a tip if a table has its name, or another tree has it as a tip."""
    if not any(tree.named_ancestors for tree in trees):
        return trees
    names = set().union(*(table.species for table in tables), *(tree.tips for tree in trees))
    sampled = set(map(normalize_name, names))
    return [
        tree.with_ancestors(name for name in tree.named_ancestors if normalize_name(name) in sampled)[0]
        for tree in trees
    ]


def _unify_tip_names(trees: list[Tree]) -> tuple[Tree, ...]:
    """Return `trees` with every species spelled as in the first. Raise `InputError` if their species differ."""
    tips = trees[0].tips
    for number, tree in enumerate(trees[1:], 2):
        with prefix_errors(f"Tree {number} of the sample"):
            tip_indices = match_names(tree.tips, tips)
            unshared = [tree.tips[i] for i in np.flatnonzero(tip_indices < 0)]
            if unshared := unshared + [tips[i] for i in np.setdiff1d(np.arange(len(tips)), tip_indices)]:
                raise InputError(
                    f"it and the first tree do not share {format_list(unshared)}. Cut every tree to the same species "
                    "with tree.subtree(names), or pick one tree with clade=NAME."
                )
        trees[number - 1] = replace(tree, tips=tuple(tips[i] for i in tip_indices.tolist()))
    return tuple(trees)


def _match_rows_to_tips(names: Sequence[str], tips: tuple[str, ...], replicates: bool) -> np.ndarray:
    tip_indices = match_names(names, tips)
    if (
        (tip_indices < 0).any() and (replicates or (tip_indices < 0).all()) and not find_duplicates(names)
    ):  # each row is a named sample
        stems = [
            name if tip >= 0 else strip_replicate_number(name) for name, tip in zip(names, tip_indices, strict=True)
        ]
        stem_indices = match_names(stems, tips)
        if (
            len(set(stem_indices[tip_indices < 0]) - {-1}) > 1
        ):  # a single match may be a numbered species, as in Anolis_sp_2
            if not replicates:
                raise InputError(
                    f"the names ({format_list(names, 3)}) are the tree's species followed by numbers. Pass "
                    "replicates=True if they are individuals, or else remove the numbers."
                )
            tip_indices = stem_indices
    if (tip_indices < 0).all():
        pairs = suggest_names(names, tips, max_count=2) or _find_prefix_pairs(names, tips)
        suggestions = "".join(f" Is {name!r} the tree's {tip}?" for name, tip in pairs)
        raise InputError(
            f"no species in the table ({format_list(names, 3)}) is in the tree ({format_list(tips, 3)}).{suggestions} "
            "Spell them alike, or name the column that holds them with species=NAME."
        )
    if not replicates and (duplicates := find_duplicates(tips[tip] for tip in tip_indices.tolist() if tip >= 0)):
        raise InputError(
            f"there are several rows for {format_list(duplicates, 30)}. Keep one row for each species, or pass "
            "replicates=True if the rows are individuals."
        )
    return tip_indices


def _find_prefix_pairs(names: Sequence[str], tips: Sequence[str]) -> list[tuple[str, str]]:
    """Up to two pairs of a name and a tip that differ by trailing words, such as a voucher or an author."""
    tokens = {name: normalize_name(name).split() for name in [*names[:10], *tips]}
    pairs = (
        (name, tip)
        for name in names[:10]
        for tip in tips
        if tokens[name][: len(tokens[tip])] == tokens[tip][: len(tokens[name])]
    )
    return list(islice(pairs, 2))


def _name_columns(tables: list[Table]) -> dict[str, str]:
    """Make the `headers` of `tables` unique in place, and return a map from aliases to those headers.

    Column numbers continue across matrices, continuous ones first, so that a file of regimes never shifts the numbers
    of the traits. `file:column` is always valid, and replaces a duplicate header.
    """
    aliases: dict[str, str] = {}
    numbered_count = 0
    header_counts = Counter(name for table in tables for name in table.headers if name)
    stem_counts = Counter(table.name for table in tables)
    for table_number, table in sorted(enumerate(tables, 1), key=lambda item: item[1].discrete):
        stem = table.name if stem_counts[table.name] == 1 else f"table{table_number}"
        names = []
        for column_number, header in enumerate(table.headers, 1):
            qualified_name = f"{stem}:{header or column_number}"
            candidates = [header] if header_counts[header] == 1 else [qualified_name] if header else []
            if table.is_positional:
                numbered_count += 1
                candidates += [stem, str(numbered_count)] if len(table.headers) == 1 else [str(numbered_count)]
            candidates = [name for name in candidates if name == header or name not in header_counts] + [qualified_name]
            names.append(candidates[0])
            alias_names = candidates if len(tables) > 1 else candidates[:-1]
            aliases |= {name: candidates[0] for name in alias_names if name != candidates[0]}
        table.headers = names
    return aliases


def _aggregate_by_species(frame: pd.DataFrame) -> pd.DataFrame:
    """Aggregate `frame` to one row per species: the mean of numeric columns, and the union of states."""
    if frame.index.is_unique:
        return frame
    numeric = frame.select_dtypes(["number", "bool"])
    columns = {name: _merge_states(column) for name, column in frame.drop(columns=numeric.columns).items()}
    means = numeric.groupby(level=0).mean()
    return pd.concat([means, pd.DataFrame(columns, means.index)], axis=1)[frame.columns].rename_axis("species")


def _merge_states(column: pd.Series) -> pd.Series:
    """Each species' states joined by "&". A Categorical keeps its categories, followed by any such combinations."""
    states: dict[str, set[str]] = {}
    for species, state in column.dropna().items():
        states.setdefault(species, set()).add(str(state))
    merged = pd.Series({species: "&".join(sorted(cells)) for species, cells in states.items()})
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return merged
    categories = {str(category): category for category in column.dtype.categories}
    categories |= {cell: cell for cell in sorted(set(merged) - set(categories))}
    return merged.map(categories).astype(pd.CategoricalDtype(list(categories.values()), column.dtype.ordered))


def _infer_trait_column(data: Dataset, tables: list[Table], se: ErrorColumns) -> str:
    """Return the name of the only numeric trait column.

    A column with any number in it is a candidate, so that a typo cannot exclude it.
    """
    errors = {data.column(name) for name in (se.values() if isinstance(se, Mapping) else [se]) if name is not None}
    columns = (name for table in tables if not table.discrete for name in table.headers if name not in errors)
    names = list(islice((c for c in columns if any(NUMBER.match(str(cell)) for cell in data.table[c].dropna())), 2))
    if len(names) != 1:
        raise InputError(f"Say which column is the trait, with trait=: {format_list(list(data.table), 20)}.")
    return names[0]
