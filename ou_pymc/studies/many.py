"""Fitting the same hypotheses to many traits or clades, with the results in one tidy table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ou_pymc.checks.compare import compare
from ou_pymc.core.settings import Settings
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.base import Hypothesis
from ou_pymc.hypotheses.panel import panel
from ou_pymc.inference.estimate import bind_hypotheses
from ou_pymc.phylo import Dataset, load, read_trees
from ou_pymc.phylo.join import join_tables
from ou_pymc.phylo.measurement import ErrorColumns, resolve_error_columns
from ou_pymc.phylo.names import to_name
from ou_pymc.progress import create_progress_bar
from ou_pymc.studies.grouping import Grouping
from ou_pymc.studies.replicate import fit_models
from ou_pymc.studies.runner import Runner
from ou_pymc.studies.tasks import concatenate_parts


class Task(NamedTuple):
    """One trait in one clade. `given` is its data set and hypotheses, or an error message."""

    clade: str
    trait: str
    given: tuple[Dataset, Mapping[str, Hypothesis]] | str


@dataclass(frozen=True, eq=False)
class Traits:
    """Fit and compare the hypotheses of each task."""

    tasks: Mapping[int, Task]
    ml: bool
    criterion: str | None
    sampling: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.tasks)

    def select_tasks(self, tasks: list[int]) -> Traits:
        return replace(self, tasks={task: self.tasks[task] for task in tasks})

    def key(self, task: int) -> dict[str, Any]:
        return {"clade": self.tasks[task].clade, "trait": self.tasks[task].trait}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        if isinstance(inputs := self.tasks[task].given, str):
            raise InputError(inputs)
        # Copy the data set, so that its cached values are freed when the task ends.
        data, hypotheses = replace(inputs[0]), inputs[1]
        comparison = compare(
            fit_models(bind_hypotheses(data, hypotheses, classical=self.ml), data, not self.ml, rng, **self.sampling),
            self.criterion,
        )
        rows = []
        for name, scores in comparison.table.drop(columns="note").to_dict("index").items():
            model = {
                "species": data.n,
                "model": name,
                **scores,
                "supported": name == comparison.supported,
                "selection": comparison.selection,
            }
            for quantity, values in comparison.fits[name].summary().to_dict("index").items():
                rows.append(model | {"quantity": quantity, **values})
        return rows


def fit_many(
    tree: Any,
    table: Any,
    hypotheses: Mapping[str, Hypothesis] | Callable[[Dataset], Mapping[str, Hypothesis]] | None = None,
    *,
    traits: Sequence[str | int] | None = None,
    clades: Sequence[str] | str | None = None,
    by: str | None = None,
    ml: bool = False,
    criterion: str | None = None,
    loading: Mapping[str, Any] | None = None,
    sampling: Mapping[str, Any] | None = None,
    **runner: Any,
) -> pd.DataFrame:
    """Fit and compare the same hypotheses for each trait in each clade.

    Parameters
    ----------
    tree, table : as for `load`.
    hypotheses : a mapping by name, or a function of the data set that returns one. By default `panel` without Shifts.
    traits : the columns, which are fitted separately.
    clades : the trees to take from a file of several, or "all".
    by : a column whose values split one tree into groups, each fitted on its own subtree. Letter case is
        ignored. A row with an `error` lists the species whose cell is empty.
    ml : whether to fit by maximum likelihood.
    criterion : as for `compare`.
    loading : further arguments of `load`. With several traits, `se` and `variance` are `{column: its errors}`.
    sampling : any of `fit`'s chains, draws, tune and target_accept.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A table with a row for each quantity of each model. A trait or clade that cannot be fitted gets one row, with the
    reason in `error`.
    """
    options, sampling = Runner(**runner), dict(sampling or {})
    if unknown := sampling.keys() - {"chains", "draws", "tune", "target_accept"}:
        raise InputError(f"sampling takes chains, draws, tune and target_accept, and not {min(unknown)}.")
    Settings(0, **sampling)  # Validate once, rather than for each trait.
    if clades == "all":
        clades = [clade_tree.name or "" for clade_tree in read_trees(tree, rooted=(loading or {}).get("rooted", False))]
    clades = [clades] if isinstance(clades, str) else clades
    traits = [traits] if isinstance(traits, str | int) else traits
    trait_names: Sequence[str | int | None] = [None] if traits is None else list(traits) or [None]
    clade_names: Sequence[str | None] = clades or [None]
    if len(trait_names) > 1:
        _require_errors_by_trait(loading or {}, str(trait_names[0]))
    tasks: list[Task] = []
    unassigned: list[dict[str, str]] = []
    with create_progress_bar("Reading", len(clade_names) * len(trait_names), options.progress, "traits") as bar:
        for clade in clade_names:
            grouping, prefix = None, f"{clade}: " if len(clade_names) > 1 else ""
            for trait, full_data in zip(
                trait_names, _load_each_trait(tree, table, trait_names, clade, **(loading or {})), strict=True
            ):
                subsets, trait_name = {str(clade or ""): full_data}, str(trait or getattr(full_data, "trait", ""))
                if by is not None and not isinstance(full_data, str):
                    grouping = grouping or Grouping(full_data, by)
                    subsets = {
                        prefix + name: _call_or_get_error(grouping.select_group, full_data, name)
                        for name in grouping.species
                    }
                    if message := grouping.describe_unassigned(full_data):
                        unassigned.append({"clade": str(clade or ""), "trait": trait_name, "error": message})
                for name, data in subsets.items():
                    inputs = (
                        data if isinstance(data, str) else _call_or_get_error(_resolve_hypotheses, data, hypotheses)
                    )
                    tasks.append(Task(name, trait_name, inputs))
                bar.update()
    results = options.run(Traits(dict(enumerate(tasks)), ml, criterion, sampling))
    if unassigned:  # These rows are not tasks, whose indices determine the seeds.
        results = concatenate_parts([results, pd.DataFrame(unassigned).assign(task=len(tasks))])
    return results.drop(columns="task")


def _require_errors_by_trait(loading: Mapping[str, Any], first_trait: str) -> None:
    for keyword in ("se", "variance"):
        errors = loading.get(keyword)
        if errors is not None and (not isinstance(errors, Mapping) or None in errors):
            raise InputError(
                f"There are several traits, so say which trait the errors are of: {keyword}={{{first_trait!r}: its "
                "column}. Traits may share a column."
            )


def _call_or_get_error(function: Callable, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except InputError as error:
        return str(error)


def _load_each_trait(
    tree: Any, table: Any, traits: Sequence[Any], clade: str | None, **load_options: Any
) -> Iterator[Dataset | str]:
    """Yield each trait's data set, as from `load`, or its error message. The files are read once."""
    if len(traits) == 1:
        yield _call_or_get_error(load, tree, table, traits[0], clade=clade, **load_options)
        return
    log = load_options.pop("log", False)
    loaded = _call_or_get_error(_join_with_errors, tree, table, clade=clade, **load_options)
    for trait in traits:
        yield loaded if isinstance(loaded, str) else _call_or_get_error(loaded.with_trait, trait, log=log)


def _join_with_errors(
    tree: Any, table: Any, se: ErrorColumns = None, variance: ErrorColumns = None, **load_options: Any
) -> Dataset:
    """The columns of errors are resolved once, since there may be one for each of thousands of traits."""
    data = join_tables(tree, table, **load_options)[0]
    return replace(data, errors=resolve_error_columns(data.column, "", se, variance, data.errors)[0])


def _resolve_hypotheses(data: Dataset, specification: Any) -> tuple[Dataset, Mapping[str, Hypothesis]]:
    """Return the data and hypotheses. A callable `specification` gets all columns; only those used are retained."""
    hypotheses = specification(data) if callable(specification) else specification or panel(data, shifts=False)
    candidates = hypotheses.values() if isinstance(hypotheses, Mapping) else [hypotheses]
    columns = [hypothesis.columns(data) for hypothesis in candidates if isinstance(hypothesis, Hypothesis)]
    if None in columns:
        return data, hypotheses
    return _select_columns(data, [name for names in columns for name in names or ()]), hypotheses


def _select_columns(data: Dataset, names: Sequence[str | int]) -> Dataset:
    """Return `data` with only the trait and the columns `names` (kept as aliases), without name-matching metadata."""
    aliases = {to_name(name): data.column(name) for name in names}
    errors = {column: data.errors[column] for column in aliases.values() if column in data.errors}
    columns = list(dict.fromkeys([*aliases.values(), *(error_column for error_column, _ in errors.values())]))

    def select_columns(table: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({column: table[column].array for column in columns}, table.index)

    records = None if data.records is None else select_columns(data.records)
    ambiguities = {column: data.doubts[column] for column in columns if column in data.doubts}
    matching_metadata: dict[str, Any] = {"respelled": {}, "left_out": (), "coded": {}}
    return replace(
        data,
        table=select_columns(data.table),
        records=records,
        aliases=aliases,
        doubts=ambiguities,
        errors=errors,
        **matching_metadata,
    )
