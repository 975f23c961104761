"""A trait on a tree, with its source table and a record of how the two were matched."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from ou_pymc.display import Part, Result, format_list, format_number
from ou_pymc.errors import InputError
from ou_pymc.phylo import labels
from ou_pymc.phylo.cells import detect_missing_codes, parse_numbers
from ou_pymc.phylo.columns import Columns
from ou_pymc.phylo.long_tables import require_single_trait
from ou_pymc.phylo.markov import MarkovModel
from ou_pymc.phylo.measurement import ErrorColumns, resolve_error_columns, validate_errors
from ou_pymc.phylo.names import find_duplicates, find_name_indices, normalize_name, require_single_name, to_name
from ou_pymc.phylo.notes import describe_name_matching, describe_tree, describe_values
from ou_pymc.phylo.painting import Painting
from ou_pymc.phylo.rounding import detect_rounding_step
from ou_pymc.phylo.states import States
from ou_pymc.phylo.tree import Tree

MIN_SPECIES = 3
TIP_DEPTH_TOLERANCE = 1e-3  # a fraction of the tree height


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Result):
    """One trait on a tree, or on a sample of trees with the same species.

    Arrays and the rows of `table` follow `tree.tips`. `values` is NaN for a tip without a value and is
    already logged if `log`. With replicates it holds the mean of each species' `counts` values, whose
    squared deviations sum to `within_ss`, and `records` keeps the individual rows.
    `respelled` maps each name that was matched after normalization to its tip; `left_out` has those that match none.
    `ancestors` are the tips that the tree had as inner nodes. `coded` maps a column to the numbers in it that
    were read as missing-value codes, and `doubts` to the ambiguity that prevents parsing it without another option.
    `errors` maps a column to its error column and an exponent: 1 for standard errors, 2 for variances.
    """

    trees: tuple[Tree, ...]
    table: pd.DataFrame
    trait: str
    values: np.ndarray
    se: np.ndarray
    log: bool = False
    counts: np.ndarray | None = None
    within_ss: np.ndarray | None = None
    paintings: Mapping[str, Painting] = field(default_factory=dict)
    citation: str = ""
    records: pd.DataFrame | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    respelled: Mapping[str, str] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    ancestors: tuple[str, ...] = ()
    coded: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    doubts: Mapping[str, str] = field(default_factory=dict)
    errors: Mapping[str, tuple[str, int]] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, tree: Tree, values: Any, se: Any = None) -> Dataset:
        """Build a data set from `values` in the order of `tree.tips`, or a Series by species. `se` may be a scalar."""
        values = _align_to_tips(values, tree, "values")
        errors = np.full(tree.num_tips, se or 0.0) if np.ndim(se) == 0 else _align_to_tips(se, tree, "errors")
        table = pd.DataFrame({"trait": values}, pd.Index(tree.tips, name="species"))
        return cls((tree,), table, "trait", values, validate_errors(errors, values, tree.tips, "se", 1))

    @property
    def tree(self) -> Tree:
        """The tree, or the first of a sample."""
        return self.trees[0]

    @property
    def traits(self) -> tuple[str, ...]:
        """The names of the columns that are analysed."""
        return (self.trait,)

    @property
    def each(self) -> tuple[Dataset, ...]:
        """A data set for each of `traits`."""
        return (self,)

    @property
    def index(self) -> pd.Index:
        """The index of `values[observed]`, flattened."""
        return pd.Index(self.species, name="species")

    def labelled(self, values: np.ndarray) -> Any:
        """Label an array shaped like `values[observed]` by species: a Series, or a DataFrame for multiple traits."""
        return pd.Series(values, self.index, name=self.trait)

    @cached_property
    def observed(self) -> np.ndarray:
        """Whether each tip has a value."""
        return ~np.isnan(self.values)

    @cached_property
    def species(self) -> tuple[str, ...]:
        """The tips with a value."""
        return tuple(compress(self.tree.tips, self.observed.tolist()))

    @cached_property
    def missing(self) -> tuple[str, ...]:
        """The tips without a value."""
        return tuple(compress(self.tree.tips, (~self.observed).tolist()))

    @property
    def n(self) -> int:
        """The number of species with a value."""
        return int(self.observed.sum())

    @cached_property
    def has_fossils(self) -> bool:
        """Whether the measured species differ in age by more than rounding."""
        return bool(
            np.ptp(self.tree.depth[self.tree.tip_nodes[self.observed]]) > TIP_DEPTH_TOLERANCE * self.tree.height
        )

    @cached_property
    def step(self) -> float:
        """The rounding step detected in the trait, before any logarithm, or 0."""
        values = self.values[self.observed]
        return 0.0 if self.counts is not None else detect_rounding_step(np.exp(values) if self.log else values)

    @property
    def label(self) -> str:
        """The trait as results name it, with its logarithm if it has one."""
        name = f"column {self.trait}" if self.trait.isdigit() else self.trait
        return f"log({name})" if self.log else name

    @cached_property
    def columns(self) -> Columns:
        """The cache of values derived from `table`."""
        return Columns(self.trees, self.table, self.records, self.aliases)

    def column(self, name: str | int) -> str:
        """Resolve a column's name, alias or number to its name in `table`."""
        return self.columns.find(name)

    def numeric(self, column: str | int) -> np.ndarray:
        """A column as numbers in tip order, with NaN for missing values."""
        values = self.read_numbers(self.column(column))
        if self.records is not None:
            values = values.groupby(level=0).mean().reindex(self.table.index)
        return values.to_numpy(copy=True)

    def get_errors(self, column: str | int) -> np.ndarray:
        """Return the standard errors that were loaded for `column`, in tip order, or zeros."""
        if self.column(column) not in self.errors:
            return np.zeros(self.tree.num_tips)
        name, power = self.errors[self.column(column)]
        return validate_errors(self.numeric(name), self.numeric(column), self.tree.tips, name, power)

    def read_numbers(self, name: str, without: Sequence[str] = ()) -> pd.Series:
        """Parse column `name` as one number per row, excluding the rows of the species in `without`."""
        if name in self.doubts:
            raise InputError(f"The column {name} {self.doubts[name]}")
        column = self.columns.rows[name]
        return parse_numbers(column[~column.index.isin(without)] if without else column)

    def with_trait(
        self, column: Any, se: ErrorColumns = None, log: Any = False, *, variance: ErrorColumns = None
    ) -> Dataset:
        """The same species with another column as the trait.

        Parameters
        ----------
        column
            The trait's name, or its number in a NEXUS matrix. Or a list of several.
        se, variance
            The column of its standard errors, or else of their squares, on the original scale. Or
            `{column: its errors}`, for the trait and for predictors.
        log
            Analyse the natural logarithm. Of several traits, it may name those to log.

        Returns
        -------
        Dataset
        """
        if len(self.each) > 1:
            return self.each[0].with_trait(column, se, log, variance=variance)
        if isinstance(column, list | tuple | pd.Index | np.ndarray) or not isinstance(log, int | np.bool_ | None):
            return build_multivariate(self, list(column) if np.ndim(column) else [column], se, log, variance)
        trait, tips = self.column(require_single_name(column, "trait at a time")), self.tree.tips
        error_columns, error_source = resolve_error_columns(self.column, trait, se, variance, self.errors)
        numbers = self.read_numbers(trait, self.dropped)
        measured = numbers.dropna()
        if log and len(nonpositive := measured[measured <= 0]):
            raise InputError(
                f"{trait} is zero or negative in {format_list(nonpositive.index)}, and has no logarithm. "
                "Correct those values, or leave log=False if the column is already logged."
            )
        transformed = np.log(measured) if log else measured
        counts = within_ss = None
        errors = np.zeros(len(tips))
        if self.records is not None:
            if error_source is not None:
                raise InputError(
                    f"With replicates=True the errors are estimated from the rows. Leave out {error_source[0]}."
                )
            is_retained = ~self.records.index.isin(self.dropped)
            for key in self.columns.key_candidates:
                if key != trait:
                    require_single_trait(trait, numbers, self.records[key][is_retained])
            groups = transformed.groupby(level=0, sort=False)
            transformed, counts = groups.mean(), groups.size().reindex(tips, fill_value=0).to_numpy(np.int64)
            within_ss = (groups.var(ddof=0) * groups.size()).reindex(tips, fill_value=0.0).to_numpy(copy=True)
            if not within_ss.any():
                raise InputError(
                    f"No species has two different values of {trait}, so there is no variance within species "
                    "to estimate. Give one row for each species and leave replicates=False."
                )
        values = transformed.reindex(tips).to_numpy(float, copy=True)
        if error_source is not None:
            errors = validate_errors(self.numeric(error_source[0]), values, tips, *error_source)
            if log:
                errors /= measured.reindex(tips, fill_value=1.0).to_numpy()
        changes = {"trait": trait, "se": errors, "log": log, "counts": counts, "within_ss": within_ss}
        return self._replace_fields(values=values, errors=error_columns, **changes)._validate_values()

    def with_values(self, values: Any) -> Dataset:
        """Other values on the same scale, in tip order or as a Series by species. `table` is not changed."""
        values = _align_to_tips(values, self.tree, "values")
        if self.counts is None or self.within_ss is None:
            return self._replace_fields(values=values)
        observed = ~np.isnan(values)
        counts = np.maximum(self.counts, 1) * observed
        return self._replace_fields(values=values, counts=counts, within_ss=self.within_ss * observed)

    def drop(self, species: str | Iterable[str]) -> Dataset:
        """Return a copy without the values of `species`. They stay in the tree, and their states inform paintings."""
        tips = find_name_indices(species, self.tree.tips, "species in the tree")
        values = self.values.copy()
        values[tips] = np.nan
        dropped = tuple(dict.fromkeys([*self.dropped, *(self.tree.tips[tip] for tip in tips)]))
        return self.with_values(values)._replace_fields(dropped=dropped)._validate_values()

    def subtree(self, species: Iterable[str]) -> Dataset:
        """Restrict the data set to `species`, on the subtree rooted at their most recent common ancestor."""
        species = list(species)
        trees = tuple(tree.subtree(species) for tree in self.trees)
        rows = find_name_indices(trees[0].tips, self.tree.tips, "species in the tree")
        arrays: dict[str, Any] = {name: getattr(self, name) for name in ("values", "se", "counts", "within_ss")}
        return replace(
            self,
            trees=trees,
            table=self.table.iloc[rows],
            records=None if self.records is None else self.records[self.records.index.isin(trees[0].tips)],
            paintings={name: painting.subtree(species).on(trees[0]) for name, painting in self.paintings.items()},
            dropped=tuple(name for name in self.dropped if name in trees[0].tips),
            ancestors=tuple(name for name in self.ancestors if name in trees[0].tips),
            **{name: array[rows] for name, array in arrays.items() if array is not None},
        )._validate_values()

    def difference(self, other: Dataset) -> str:
        """Describe how `other` differs, ignoring the order of rows and children. Return "" if it is equivalent."""
        if other is self:
            return ""
        if unshared_species := sorted(set(self.species) ^ set(other.species)):
            return f"only one has {format_list(unshared_species)}"
        self_indices, other_indices = (
            np.flatnonzero(data.observed)[np.argsort(data.species)] for data in (self, other)
        )
        if self.values.shape[1:] != other.values.shape[1:]:
            return "the traits differ"
        for name, description in (("values", "values"), ("se", "standard errors"), ("within_ss", "replicates")):
            a, b = getattr(self, name), getattr(other, name)
            if a is not b and (
                a is None or b is None or not np.allclose(a[self_indices], b[other_indices], 1e-10, 0, equal_nan=True)
            ):
                return f"the {description} differ"
        trees_match = len(self.trees) == len(other.trees) and all(
            map(Tree.same_as, self.trees, other.trees, strict=True)
        )
        return "" if trees_match else "the trees differ"

    def _replace_fields(self, **changes: Any) -> Dataset:
        return replace(self, **changes).sharing(self)

    def sharing(self, other: Dataset) -> Self:
        """Reuse the `columns` cache of `other`, which must have the same trees and table, and return `self`."""
        object.__setattr__(self, "columns", other.columns)
        return self

    def _validate_values(self) -> Dataset:
        if self.n < MIN_SPECIES:
            raise InputError(
                f"Too few species have a value of {self.label}: {self.n}, where at least {MIN_SPECIES} are "
                "needed. Check the column, and that the table spells species as the tree does."
            )
        values = self.values[self.observed]
        if np.ptp(values) <= 1e-14 * np.abs(values).max():
            raise InputError(
                f"{self.label} is constant: {format_number(values[0])} in every species. Choose a trait that varies."
            )
        return self

    def paint(
        self,
        column: str | int,
        model: str = "equal",
        order: Sequence[object] | None = None,
        *,
        nodes: str | None = None,
        shift_point: float = 0,
    ) -> Painting:
        """One history of the regimes in a column. Of a sample of trees, the first is painted.

        By default it is the history of that name that came with the data, or else a reconstruction: nodes take
        their jointly most probable states under a Markov model fitted to the column.

        Parameters
        ----------
        column
            The tips' regimes.
        model, order
            The Markov model, as in `draw_paintings`.
        nodes
            "labels" takes the regimes of the inner nodes from the tree's labels, as OUwie and slouch keep them.
        shift_point
            The position of a change as a fraction of its branch: 0 at the parent, as in ouch, or 0.5, as in OUwie.

        Returns
        -------
        Painting
        """
        if nodes not in (None, "labels"):
            raise InputError(f'Give nodes="labels" or leave it out; there is no {nodes!r}.')
        if nodes == "labels":
            return labels.apply_shift_point(
                labels.paint_from_labels_and_states(self.tree, self.columns.get_states(self.column(column))),
                shift_point,
            )
        if painting := self.known_history(column):
            if shift_point:
                raise InputError(f"The history of {column} already places its changes. Leave out shift_point.")
            return painting
        return labels.apply_shift_point(self.markov(column, model, order).painting, shift_point)

    def known_history(self, column: str | int) -> Painting | None:
        """Return the entry of `paintings` named `column`, or None."""
        name = normalize_name(require_single_name(column, "column"))
        return next(
            (painting for history_name, painting in self.paintings.items() if normalize_name(history_name) == name),
            None,
        )

    def markov(self, column: str | int, model: str = "equal", order: Sequence[object] | None = None) -> MarkovModel:
        """The Markov model of a column on the first tree, with its rates at their maximum likelihood."""
        return self.columns.get_markov_model(self.column(column), 0, model, order)

    def align(self, paintings: Painting | Iterable[Painting]) -> list[Painting]:
        """Align external paintings with the trees and table of this data set.

        Each is mapped onto its tree. One that was read from the labels of inner nodes takes its tips' regimes from
        the column that has those regimes. A contradiction with such a column is reported by `describe`.

        Parameters
        ----------
        paintings
            One or more. For a sample of trees, the same number for each, in the order of the trees.

        Returns
        -------
        list of Painting
        """
        paintings = [paintings] if isinstance(paintings, Painting) else list(paintings)
        if len(self.trees) > 1 and len(paintings) % len(self.trees):
            raise InputError(
                f"There are {len(self.trees)} trees and {len(paintings)} paintings. Give each tree the same "
                "number, in the order of the trees, or name a column of tip states."
            )
        tree_ids = {id(tree) for tree in self.trees}
        paintings_per_tree = max(len(paintings) // len(self.trees), 1)
        aligned = [
            p if id(p.tree) in tree_ids else p.on(self.trees[i // paintings_per_tree]) for i, p in enumerate(paintings)
        ]
        return [labels.reconcile_painting(p, self.columns_with(p.present_names)) for p in aligned]

    def columns_with(self, regimes: Iterable[str]) -> list[States]:
        """Return the `States` of each non-trait column that contains some of `regimes`."""
        return [states for states in self.columns.find_regime_columns(regimes) if states.column not in self.traits]

    def paint_each(self, column: str | int) -> list[Painting]:
        """A reconstruction from tip states, under equal rates, on each of `trees`."""
        return [self.columns.get_markov_model(self.column(column), tree).painting for tree in range(len(self.trees))]

    def draw_paintings(
        self,
        column: str | int,
        size: int,
        *,
        model: str = "equal",
        order: Sequence[object] | None = None,
        seed: int | np.random.Generator | None = None,
        trees: Iterable[int] | None = None,
    ) -> list[Painting]:
        """Stochastic character maps of a column, distributed evenly over `trees`, with rates fitted on each.

        `model` is `equal` (one rate), `ordered` (one rate, between neighbours in `order`, which numbered
        states need not be given) or `free` (a rate for each direction between each pair). `trees` may
        instead give each painting's tree, by its number in the sample, in ascending order.
        """
        if size < 1:
            raise InputError(f"Cannot draw {size} paintings. Ask for at least one.")
        name, rng = self.column(column), np.random.default_rng(seed)
        draw_counts = Counter(
            (draw * len(self.trees) // size for draw in range(size)) if trees is None else map(int, trees)
        )
        return [
            painting
            for tree, draw_count in draw_counts.items()
            for painting in self.columns.get_markov_model(name, tree, model, order).draw(draw_count, rng)
        ]

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Messages on inexact name matches, transformations of the values, and assumptions about the tree."""
        return (*describe_name_matching(self), *describe_values(self), *describe_tree(self))

    def parts(self) -> list[Part]:
        parts: list[Part] = [f"{self.label} in {self.n:,} species"]
        sample = f"The first of {len(self.trees):,} trees" if len(self.trees) > 1 else "Tree"
        parts.append(f"{sample}: {self.tree.describe()}")
        parts += self.on_values() if self.n else []
        parts += [f"{name}: {painting.describe()}" for name, painting in self.paintings.items()]
        return [*parts, *self.notes, *([f"Source: {self.citation}"] if self.citation else [])]

    def on_values(self) -> list[Part]:
        values = self.values[self.observed]
        errors = f" Mean standard error {format_number(self.se[self.observed].mean())}." if self.se.any() else ""
        return [
            f"Values from {format_number(values.min())} to {format_number(values.max())}, mean "
            f"{format_number(values.mean())}.{errors} Columns: {format_list(list(self.table.columns), 20)}."
        ]


@singledispatch
def build_multivariate(
    data: Dataset, columns: Sequence[Any], se: ErrorColumns, log: Any, variance: ErrorColumns
) -> Dataset:
    """Implement `Dataset.with_trait` for a list of `columns`.

    The result is a subclass of `Dataset`, so its module, `traits`, registers the implementation. The package's
    `__init__` imports that module.
    """
    raise NotImplementedError(f"build_multivariate has no implementation for {type(data).__name__}.")


def _align_to_tips(values: Any, tree: Tree, description: str) -> np.ndarray:
    if isinstance(values, pd.Series):
        if duplicates := find_duplicates(map(to_name, values.index)):
            raise InputError(
                f"The {description} name {format_list(duplicates)} more than once. Give one for each species."
            )
        array = np.full(tree.num_tips, np.nan)
        array[find_name_indices(values.index, tree.tips, "species in the tree")] = parse_numbers(
            values.rename(description)
        )
        if codes := detect_missing_codes(array):
            raise InputError(f"The {description} have {codes[0]:g}, a code for a missing value. Replace it with NaN.")
        return array
    array = np.array(values, dtype=float)
    if array.shape != (tree.num_tips,) or np.isinf(array).any():
        raise InputError(f"Give {tree.num_tips} finite {description} in the order of the tips, with NaN for none.")
    return array
