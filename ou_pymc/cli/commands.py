"""The subcommands. `run_NAME` implements `ou-pymc NAME` with a few calls to the public API."""

from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import exp
from pathlib import Path
from typing import Any

import ou_pymc as ou
from ou_pymc.cli.arguments import annotate_with_flags
from ou_pymc.display import Result, TextResult
from ou_pymc.files import replace_atomically
from ou_pymc.reporting.output import encode_csv, is_html_path, require_writable

DEMO_INTRODUCTION = """\
Does body size in Caribbean anoles go with where they live? The six ecomorphs are crown giant (CG),
grass-bush (GB), trunk-crown (TC), trunk-ground (TG), trunk (Tr) and twig (Tw)."""


def _print_results(*results: object) -> None:
    """Print each result, annotating Python options in its text with their flags. Tables are unchanged."""
    for result in results:
        if isinstance(result, Result):
            result = TextResult(
                [annotate_with_flags(part) if isinstance(part, str) else part for part in result.parts()]
            )
        print(result, end="\n\n", flush=True)


def _get_sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("draws", "target_accept")}


def _get_loading_options(arguments: Namespace) -> dict[str, Any]:
    names = ("log", "replicates", "species", "sheet", "missing", "decimal", "rooted")
    errors = {name: _parse_error_columns(name, getattr(arguments, name) or []) for name in ("se", "variance")}
    return errors | {name: getattr(arguments, name) for name in names}


def _parse_error_columns(flag: str, values: list[str]) -> Any:
    """Parse the values of `--se` or `--variance`: the trait's error column, or `COLUMN=ERROR_COLUMN`."""
    error_columns = {column or None: errors for column, _, errors in (text.rpartition("=") for text in values)}
    if len(error_columns) < len(values):
        raise ou.InputError(f"--{flag} is given twice for one column. For a predictor write --{flag} PREDICTOR=COLUMN.")
    return error_columns if error_columns.keys() - {None} else error_columns.get(None)


def _get_model_options(arguments: Namespace) -> dict[str, Any]:
    return {
        name: getattr(arguments, name)
        for name in ("root", "predictors", "tracks", "noise", "pull", "convergent", "vary", "rates")
        if name in arguments
    }


def _get_runner_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("seed", "out", "workers", "scheduler")}


def _resolve_tables_and_regimes(arguments: Namespace) -> tuple[Any, Any]:
    """Resolve `--regimes`, which is a column, a file of painted trees, or an additional one-column table."""
    tables, regimes = list(arguments.traits), arguments.regimes
    if regimes is not None and Path(regimes).is_file():
        try:
            regimes = ou.read_paintings(regimes, root_first=arguments.root_first)
        except ou.InputError:
            states = None
            with suppress(ou.InputError):
                states = ou.read_table(regimes, missing=[])  # `load` interprets missing-value codes.
            if states is None or states.shape[1] != 1 or states.empty:
                raise
            states = states.rename_axis(arguments.species or "species")
            tables, regimes = [*tables, states.set_axis([Path(regimes).stem], axis=1)], Path(regimes).stem
    if (arguments.nodes or arguments.shift_point) and (arguments.stochastic or not isinstance(regimes, str)):
        raise ou.InputError(
            "--nodes and --shift-point paint one history from a column. Give the labelled tree as TREE, name the "
            "column with --regimes, and leave out --stochastic."
        )
    if arguments.stochastic:
        if not isinstance(regimes, str):
            raise ou.InputError("--stochastic draws paintings from tip states. Name their column with --regimes.")
        regimes = ou.Stochastic(regimes, seed=arguments.seed)
    return tables if len(tables) > 1 else tables[0], regimes


def _load_dataset(arguments: Namespace, tables: Any) -> ou.Dataset:
    options = _get_loading_options(arguments) | {"log": arguments.log_only or arguments.log}
    return ou.load(arguments.tree, tables, arguments.trait, clade=arguments.clade, **options)


def _build_hypotheses(
    data: ou.Dataset, regimes: Any, arguments: Namespace, shifts: bool
) -> Mapping[str, ou.Hypothesis]:
    if arguments.nodes or arguments.shift_point:
        regimes = data.paint(regimes, nodes=arguments.nodes, shift_point=arguments.shift_point)
    extra_hypotheses = {
        name: getattr(ou, name)(noise=arguments.noise, predictors=[*arguments.predictors, *arguments.tracks])
        for name in getattr(arguments, "also", ())
    }
    return (
        ou.panel(data, regimes, merge=dict(arguments.merge), shifts=shifts, **_get_model_options(arguments))
        | extra_hypotheses
    )


def _validate_arguments(arguments: Namespace) -> None:
    """Raise `InputError` for invalid arguments that can be detected before fitting."""
    criterion = getattr(arguments, "criterion", None)
    if criterion and arguments.ml != (criterion in ("aicc", "bic")):
        raise ou.InputError(f"--criterion {criterion} is for fits {'without' if arguments.ml else 'with'} --ml.")
    for flag in ("convergent", "draws", "sensitivity") if getattr(arguments, "ml", False) else ():
        if getattr(arguments, flag, None):
            raise ou.InputError(f"--{flag} is for Bayesian fits. Leave out it or --ml.")
    if arguments.out and "overwrite" in arguments:
        require_writable(arguments.out, arguments.overwrite)


def _fit_and_compare(data: ou.Dataset, hypotheses: Mapping[str, ou.Hypothesis], arguments: Namespace) -> Any:
    fits = (
        ou.fit_ml(data, hypotheses)
        if arguments.ml
        else ou.fit(data, hypotheses, seed=arguments.seed, **_get_sampling_options(arguments))
    )
    comparison = ou.compare(fits, arguments.criterion, refits=arguments.refits)
    _print_results(comparison, *([ou.sensitivity(comparison.fits, "standard")] if arguments.sensitivity else []))
    if arguments.out:
        print(
            "Report:", ou.report(fits, arguments.out, comparison=comparison, overwrite=arguments.overwrite), end="\n\n"
        )
    return comparison


def run_demo(arguments: Namespace) -> None:
    _validate_arguments(arguments)
    _print_results(DEMO_INTRODUCTION)
    anoles = ou.example("anoles")
    data = replace(anoles, table=anoles.table.assign(length=anoles.table.SVL.map(exp))).with_trait("length", log=True)
    _fit_and_compare(data, ou.panel(data, "ecomorph", shifts=False), arguments)


def run_compare(arguments: Namespace) -> None:
    _validate_arguments(arguments)
    tables, regimes = _resolve_tables_and_regimes(arguments)
    data, include_shifts = _load_dataset(arguments, tables), not (arguments.ml or arguments.no_shifts)
    hypotheses = _build_hypotheses(data, regimes, arguments, include_shifts)
    _print_results(data)
    comparison = _fit_and_compare(data, hypotheses, arguments)
    best = comparison.named[comparison.best or comparison.table.index[0]]
    _print_results(TextResult(best.parts(history=False)))


def run_shifts(arguments: Namespace) -> None:
    _validate_arguments(arguments)
    if arguments.stepwise and arguments.convergent:
        raise ou.InputError("--convergent is for the Bayesian fit. Leave out it or --stepwise.")
    if arguments.stepwise and (arguments.out or arguments.noise or arguments.predictors or arguments.slopes):
        raise ou.InputError("--out, --noise and --predictors are for the Bayesian fit. Leave out them or --stepwise.")
    output_path = Path(arguments.out or "")
    tree_path = output_path.with_suffix(".nex") if is_html_path(output_path) else output_path / "shifts.nex"
    if arguments.out and tree_path.exists() and not arguments.overwrite:
        raise ou.InputError(f"{tree_path} already exists. Choose another path, or allow overwrite.")
    data = _load_dataset(arguments, arguments.traits if len(arguments.traits) > 1 else arguments.traits[0])
    _print_results(data)
    if arguments.stepwise:
        return _print_results(ou.search_shifts(data, seed=arguments.seed))
    hypothesis = ou.Shifts(
        arguments.expected, vary=("beta",) if arguments.slopes else (), **_get_model_options(arguments)
    )
    fit = ou.fit(data, hypothesis, seed=arguments.seed, **_get_sampling_options(arguments))
    _print_results(fit, *([ou.sensitivity(fit, "standard")] if arguments.sensitivity else []))
    if arguments.out:
        fits = {fit.label: fit}
        print(
            "Report:",
            ou.report(
                fits, arguments.out, comparison=ou.compare(fits, refits=arguments.refits), overwrite=arguments.overwrite
            ),
        )
        fit.write_tree(tree_path)
        print("Tree for FigTree:", tree_path)


def run_many(arguments: Namespace) -> int:
    _validate_arguments(arguments)
    tables, regimes = _resolve_tables_and_regimes(arguments)
    table = ou.fit_many(
        arguments.tree,
        tables,
        partial(_build_hypotheses, regimes=regimes, arguments=arguments, shifts=False),
        traits=arguments.trait,
        clades="all" if arguments.clade == ["all"] else arguments.clade,
        by=arguments.by,
        ml=arguments.ml,
        criterion=arguments.criterion,
        loading=_get_loading_options(arguments),
        sampling=_get_sampling_options(arguments),
        **_get_runner_options(arguments),
    )
    best = table.drop_duplicates(["clade", "trait"])
    summary = best[best.error == ""].filter(["clade", "trait", "species", "model", "supported", "selection"])
    if len(summary):
        _print_results("The best model of each:", summary.astype({"species": int}).to_string(index=False))
    for row in best[best.error != ""].itertuples():
        print(f"Failed: {' '.join(filter(None, [row.clade, row.trait]))}: {annotate_with_flags(row.error)}")
    if arguments.out:
        with replace_atomically(Path(arguments.out) / "fits.csv") as file:
            file.write_bytes(encode_csv(table.set_index(["clade", "trait"])))
        print("Every estimate:", Path(arguments.out) / "fits.csv")
    return int(summary.empty)


def run_study(arguments: Namespace) -> None:
    sizes = {name: getattr(arguments, name) for name in ("triples", "paintings", "subtrees", "datasets")}
    tree = arguments.tree and ou.read_tree(arguments.tree, rooted=arguments.rooted)
    result = ou.study(tree, **sizes, **_get_runner_options(arguments))
    _print_results(result)
    if arguments.out:
        from matplotlib.figure import Figure

        for figure_number in range(2, 7):
            figure = Figure()
            ou.plot_study(result, figure_number, figure)
            with replace_atomically(Path(arguments.out) / f"figure-{figure_number}.pdf") as file:
                figure.savefig(file, format="pdf")
        print("Results and the paper's Figures 2 to 6:", arguments.out)
