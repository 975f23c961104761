"""The content and section order of the report."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ou_pymc import plots
from ou_pymc.checks.adequacy import Adequacy, adequacy
from ou_pymc.checks.compare import compare
from ou_pymc.checks.comparison import Comparison
from ou_pymc.checks.identifiability import Identifiability, identifiability
from ou_pymc.checks.reported_estimates import SCORE_COLUMNS
from ou_pymc.checks.sensitivity import Sensitivity, sensitivity
from ou_pymc.core.draws import format_row_name
from ou_pymc.core.histories import Histories
from ou_pymc.display import Result, format_list
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.files import PathLike
from ou_pymc.inference.estimate import Estimate
from ou_pymc.inference.fit import Fit
from ou_pymc.inference.ml import MLFit
from ou_pymc.phylo import Dataset
from ou_pymc.plots.trees import draw_data
from ou_pymc.reporting.document import Document
from ou_pymc.reporting.methods import format_methods, format_supplement, list_references
from ou_pymc.reporting.output import is_html_path, require_writable, slugify_name, write_report

# A leading model is among the 3 with the highest weights and has a weight of at least 0.1.
MIN_LEADING_WEIGHT, MAX_LEADING_MODELS = 0.1, 3
MIN_AVERAGED_PROBABILITY = 0.001  # for a model-averaged estimate to appear on the page
MIN_SHIFT_PROBABILITY = 0.01  # for a branch to appear in the table of shifts


class CheckResults(NamedTuple):
    """Each check's result, or the reason that it is unsupported. `sensitivity` is None for an ML fit."""

    adequacy: Adequacy | str
    sensitivity: Sensitivity | str | None
    identifiability: Identifiability | str

    @property
    def completed_topics(self) -> list[str]:
        return [topic for topic, check in self._asdict().items() if isinstance(check, Result)]

    @classmethod
    def from_comparison(cls, comparison: Comparison, name: str) -> CheckResults:
        fit = comparison.named[name]
        check_adequacy = (lambda _: comparison.adequacy) if name == comparison.best else adequacy

        def run_check(check: Callable) -> Any:
            try:
                return check(fit)
            except Unsupported as error:
                return f"Not checked. {error}"

        return cls(
            run_check(check_adequacy),
            run_check(sensitivity) if isinstance(fit, Fit) else None,
            run_check(identifiability),
        )


def report(
    fits: Mapping[str, Any] | Estimate,
    path: PathLike,
    *,
    criterion: str | None = None,
    comparison: Comparison | None = None,
    overwrite: bool = False,
) -> Path:
    """Write one self-contained HTML page: the answer, tables for a manuscript, figures, checks and methods.

    Parameters
    ----------
    fits : one fit, or a mapping from names to fits.
    path : a path ending in .html receives only the page. Any other is the output directory for report.html,
        tables/*.csv and figures/*.pdf.
    criterion : as for `compare`.
    comparison : a precomputed comparison of `fits`.
    overwrite : whether to replace existing results. They are preserved if writing fails.

    Returns
    -------
    The path of the page.
    """
    page = require_writable(path, overwrite)
    fits, comparison = _resolve_comparison(fits, criterion, comparison)
    headline_names, featured_names = _select_featured_models(comparison) if comparison else (set(), [])
    checks = {name: CheckResults.from_comparison(comparison, name) for name in featured_names} if comparison else {}
    data = next(iter(fits.values())).data
    document = Document(f"Evolution of {data.label} in {data.n:,} species", include_files=not is_html_path(path))
    ranked_fits = {name: fits[name] for name in comparison.table.index} if comparison else fits

    _add_verdicts(document, ranked_fits, comparison, checks, headline_names)
    if comparison:
        _add_comparison(document, comparison)
    painted_fits = [fit for fit in ranked_fits.values() if fit.model.histories.paintings]
    _add_data(document, data, max(painted_fits, key=lambda fit: len(fit.model.histories.regimes), default=None))
    for name, fit in ranked_fits.items():
        document.add_section(f"Model {name}")
        _add_model(document, f"{list(fits).index(name) + 1}-{slugify_name(name)}".strip("-"), fit, checks.get(name))
    document.add_section("Methods")
    checks_by_fit = {name: results.completed_topics for name, results in checks.items()}
    paragraph, details = format_methods(fits, comparison, checks_by_fit), format_supplement(fits, checks_by_fit)
    document.add_text(paragraph)
    document.add_passage("References", *list_references(" ".join([paragraph, *details])))
    document.add_section("Supplement")
    for text in details:
        document.add_text(text)

    require_writable(path, overwrite)  # Another process may have written to `path` since the first check.
    write_report(page, document.render_html(), document.files)
    return page


def _resolve_comparison(
    fits: Any, criterion: str | None, comparison: Comparison | None
) -> tuple[dict[str, Any], Comparison | None]:
    """Return the fits by name and their comparison, which is None if every fit is prior-only."""
    if isinstance(fits, Estimate):
        fits = {fits.label: fits}
    if not (isinstance(fits, Mapping) and fits and all(isinstance(fit, Estimate) for fit in fits.values())):
        raise InputError("report needs a fit, or fits by name as ou.fit returns for a dict of hypotheses.")
    if comparison is None:
        all_prior_only = all(isinstance(fit, Fit) and fit.prior_only for fit in fits.values())
        if all_prior_only:
            return {name: fit.named(name) for name, fit in fits.items()}, None
        comparison = compare(fits, criterion)
    if not isinstance(comparison, Comparison) or dict(comparison.fits) != {
        **fits,
        **{name: comparison.fits[name] for name in comparison.added},
    }:
        raise InputError("The comparison is not of these fits. Give ou.compare(fits), or leave it out.")
    if criterion is not None and criterion.lower() != comparison.criterion:
        raise InputError(f"The comparison is by {comparison.criterion}, not {criterion}. Give only one of the two.")
    return comparison.named, comparison


def _select_featured_models(comparison: Comparison) -> tuple[set[str | None], list[str]]:
    """Return the names of the headline models and of the featured models.

    Headline models have their checks in the first section: the leading models, and the user's main hypotheses
    regardless of rank. Featured models get every check and figure: the headline models and the user's other hypotheses.
    """
    table, user_models = comparison.table, _select_user_models(comparison)
    weights = table["weight" if "weight" in table else "probability"].nlargest(MAX_LEADING_MODELS)
    max_regime_count = max((len(model.histories.regimes) for model in user_models.values()), default=0)
    main_names = (
        name
        for name, model in user_models.items()
        if len(user_models) <= MAX_LEADING_MODELS
        or model.properties.is_custom
        or len(model.histories.regimes) == max_regime_count
    )
    headline_names = {
        table.index[0],
        comparison.best,
        comparison.supported,
        *weights.index[weights >= MIN_LEADING_WEIGHT],
        *main_names,
    }
    return headline_names, [name for name in table.index if name in headline_names or name in user_models]


def _select_user_models(comparison: Comparison) -> dict[str, Any]:
    """Return the user's hypotheses: custom models and OU models with regimes, or all if there are at most 3."""
    supplied_models = {name: fit.model for name, fit in comparison.fits.items() if name not in comparison.added}
    return {
        name: model
        for name, model in supplied_models.items()
        if len(supplied_models) <= MAX_LEADING_MODELS
        or model.summary.properties.is_custom
        or (model.summary.properties.has_mean_reversion and model.histories.paintings)
    }


def _add_verdicts(
    document: Document,
    fits: Mapping[str, Any],
    comparison: Comparison | None,
    checks: Mapping[str, CheckResults],
    headline_names: set[str | None],
) -> None:
    document.add_section("Answer")
    if comparison is None:
        document.add_verdict("Prior only", "The data were not used: nothing here is a result about them.", False)
    else:
        document.add_text(comparison.answer, "blockquote")
        for topic, text in comparison.answers.items() if len(fits) > 1 else ():
            if topic != "Adequacy":  # Adequacy is reported under each headline model.
                document.add_verdict(topic, text)
    for name, fit in fits.items():
        has_shift_search = fit.shift_search and comparison is not None
        if name not in headline_names and fit.converged and not has_shift_search:
            continue
        document.add_text(name, "h3")
        if isinstance(fit, Fit):
            document.add_verdict("Convergence", fit.diagnosis, fit.converged)
        for topic, check in checks[name]._asdict().items() if name in headline_names else ():
            if isinstance(check, str):
                document.add_verdict(topic.capitalize(), check)
            elif check is not None:
                advice = check.advice if isinstance(check, Adequacy) else []
                document.add_verdict(topic.capitalize(), " ".join([check.verdict, *advice]), check.ok)
        if has_shift_search and fit.sharing:
            document.add_verdict("Shared optima", fit.sharing.verdict)
        if has_shift_search:
            document.add_verdict("Shifts", fit.shift_map.verdict, False if fit.shift_map.from_prior else None)
    if checks and (unchecked_names := [name for name in fits if name not in checks]):
        document.add_text(f"These were not put through every check: {format_list(unchecked_names, 20)}.")


def _add_comparison(document: Document, comparison: Comparison) -> None:
    has_multiple_fits = len(comparison.fits) > 1
    document.add_section("Comparison" if has_multiple_fits else "Estimates")
    manuscript = comparison.manuscript().rename_axis("model")
    # Use U+2212, since a spreadsheet parses text that starts with a hyphen as a formula.
    interval_columns = [column for column in manuscript if "[" in column]
    manuscript[interval_columns] = manuscript[interval_columns].replace(r"(?<!e)-", "\N{MINUS SIGN}", regex=True)
    document.add_passage(
        "Table for a manuscript", _collapse_estimates(manuscript), "Estimates with 95% intervals. * See the row's note."
    )
    document.add_table("manuscript", manuscript)
    document.add_table("comparison", comparison.table.rename_axis("model"))
    if has_multiple_fits:
        document.add_figure("comparison", plots.plot_comparison, comparison)
        document.add_passage("Criteria", comparison.display_table)
        if len(averaged := comparison.averaged()):
            text = "Each row averages the models in which it means the same, by their share of the support."
            document.add_passage(
                "Estimates averaged over models", text, averaged[averaged.probability >= MIN_AVERAGED_PROBABILITY]
            )
            document.add_table("averaged", averaged)


def _collapse_estimates(manuscript: pd.DataFrame) -> pd.DataFrame:
    """Join each model's estimates into one cell to fit the page width, with no line break inside an estimate."""
    scores = [column for column in manuscript if column in SCORE_COLUMNS]
    estimates = manuscript.drop(columns=[*scores, "root", "note"], errors="ignore")
    cells = [
        "; ".join(f"{row} {text}".replace(" ", "\N{NO-BREAK SPACE}") for row, text in model_estimates.items() if text)
        for _, model_estimates in estimates.iterrows()
    ]
    return manuscript[scores].assign(estimates=cells).join(manuscript.filter(["root", "note"]))


def _add_data(document: Document, data: Dataset, painted_fit: Estimate | None) -> None:
    document.add_section("Data")
    document.add_result(data)
    document.add_figure("data", draw_data, data, painted_fit.model.histories if painted_fit else Histories(data.trees))
    species = pd.Index([*data.tree.tips, *data.left_out], name="species")
    columns = {
        format_row_name(name, trait_data.trait if len(data.traits) > 1 else None): values
        for trait_data in data.each
        for name, values in (("value", trait_data.values), ("se", trait_data.se))
    }
    table = pd.DataFrame(columns, data.tree.tips).reindex(species)
    table["status"] = "analysed"
    for status, names in (("no value", data.missing), ("dropped", data.dropped), ("not in the tree", data.left_out)):
        table.loc[species.isin(names), "status"] = status
    document.add_table("species", table)


def _add_model(document: Document, filename_prefix: str, fit: Any, checks: CheckResults | None) -> None:
    """Add the summary and priors of `fit`, and its checks and figures if `checks` is not None."""
    document.add_passage(*fit.parts(history=False))
    summary = fit.summary()
    if isinstance(fit, MLFit) and document.include_files:
        summary = summary.join(fit.intervals()[["lower", "upper"]])
    document.add_table(f"{filename_prefix}-summary", summary.rename_axis("quantity"))
    if isinstance(fit, Fit):
        document.add_table(f"{filename_prefix}-priors", fit.model.describe_priors())
        if fit.prior_only:
            document.add_figure(f"{filename_prefix}-prior", plots.plot_prior_posterior, fit)
            document.add_figure(f"{filename_prefix}-prior-predictive", plots.plot_prior_predictive, fit)
            return
    if isinstance(fit, Fit) and fit.sharing:
        document.add_figure(f"{filename_prefix}-shared-optima", plots.plot_shared_optima, fit)
        groups = fit.sharing.groups().drop(columns="tips")
        document.add_table(
            f"{filename_prefix}-groups",
            groups.assign(clades=["; ".join(map(" ".join, clades)) for clades in groups.clades]),
        )
        document.add_table(f"{filename_prefix}-shared-optima", fit.shared_optima())
    if fit.shift_search:
        document.add_figure(f"{filename_prefix}-shifts", plots.plot_shifts, fit)
        document.add_table(f"{filename_prefix}-shifts", _label_branches(fit, fit.shifts(MIN_SHIFT_PROBABILITY)))
    if isinstance(fit, Fit) and (fit.rate_map or fit.jump_map):
        document.add_figure(f"{filename_prefix}-rates", plots.plot_rates, fit)
        for kind, events in (("rate-shifts", fit.rate_map), ("jumps", fit.jump_map)):
            if events:
                document.add_table(
                    f"{filename_prefix}-{kind}", _label_branches(fit, events.table(MIN_SHIFT_PROBABILITY, 0.95))
                )
    if checks is None:
        return
    if fit.model.histories.sampled:
        document.add_figure(f"{filename_prefix}-history", plots.plot_history, fit)
    optima_plot: dict[str, Any] = {"optima": plots.plot_optima} if fit.model.summary.optimum_name else {}
    figures = {"regression": plots.plot_regression, **optima_plot, "phenogram": plots.plot_phenogram}
    if len(fit.data.traits) > 1:
        figures = {"morphospace": plots.plot_morphospace, "correlations": plots.plot_correlations}
    for name, plot in figures.items():
        with suppress(Unsupported):
            document.add_figure(f"{filename_prefix}-{name}", plot, fit)
    if isinstance(fit, MLFit) and "phi" in fit.rows:
        document.add_figure(f"{filename_prefix}-surface", plots.plot_surface, fit)
    for topic, check in checks._asdict().items():
        if check is None or isinstance(check, str):
            continue
        document.add_result(check)
        document.add_table(f"{filename_prefix}-{topic}", check.table)
        if topic == "adequacy":
            document.add_figure(f"{filename_prefix}-adequacy", plots.plot_adequacy, check)
        elif topic == "sensitivity" and len(check.table):
            document.add_figure(f"{filename_prefix}-sensitivity", plots.plot_sensitivity, check)
            document.add_figure(f"{filename_prefix}-prior-posterior", plots.plot_prior_posterior, fit)
            document.add_figure(f"{filename_prefix}-prior-predictive", plots.plot_prior_predictive, fit)


def _label_branches(fit: Fit, table: pd.DataFrame) -> pd.DataFrame:
    """Replace the `tips` column, which is too long for a cell, with the branch name and species count."""
    table.insert(0, "species", [len(tips) for tips in table.pop("tips")])
    table.insert(0, "branch", [fit.data.tree.branch_name(node) for node in table.index])
    return table
