"""Identifiability of a hypothesis's parameters from the data."""

from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Scale, format_row_name
from ou_pymc.core.findings import Finding, Note
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.inference.estimate import Estimate, join_notes
from ou_pymc.inference.ml import MLFit
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset

MAX_CONTRAST_REGIMES = 6  # With more regimes, the pairwise differences are not listed.


@dataclass(frozen=True, eq=False, repr=False)
class Identifiability(Result):
    """`table` has the parameters and their regime contrasts, with an estimate where one exists."""

    label: str
    model: Model
    table: pd.DataFrame
    rank: int
    findings: list[Finding]
    warnings: list[str]

    @property
    def ok(self) -> bool:
        """Whether there are no findings. This does not prove identifiability."""
        return not self.findings

    @property
    def verdict(self) -> str:
        if self.ok:
            return "No fault found: different parameter values give different likelihoods, and none lies at an extreme."
        return " ".join(finding.message for finding in self.findings)

    def parts(self) -> list[Part]:
        parts: list[Part] = [
            f"Identifiability of {self.label}",
            *self.warnings,
            self.verdict,
            self.table,
        ]
        if len(self.model.histories.paintings) == 1 and self.model.summary.properties.has_mean_reversion:
            painting = self.model.histories.paintings[0]
            single_origin_regimes = [
                name for name, origin_count in zip(painting.regimes, painting.origins, strict=True) if origin_count == 1
            ]
            if len(single_origin_regimes) == len(painting.regimes) > 1:
                parts.append(
                    f"Every regime ({format_list(single_origin_regimes)}) is one connected piece of the tree. "
                    "More species "
                    "would not make the optima precise (Ho and Ané 2014), and one origin cannot show that the regime "
                    "is the cause."
                )
        return parts


def identifiability(data: Dataset | Estimate, hypothesis: Any = None) -> Identifiability:
    """Report which parameters of a hypothesis are identifiable from the data, without sampling.

    Parameters
    ----------
    data, hypothesis : a data set and a hypothesis, for maximum-likelihood estimates; or a fit alone, for its estimates.

    Returns
    -------
    A result with a `verdict`, `ok`, the `rank` of the mean's design, and a `table`.
    """
    fit: Estimate | None = None
    if isinstance(data, Estimate):
        data.require_posterior("identifiability")
        fit, model = data, data.model
    elif hasattr(hypothesis, "bind"):
        model = hypothesis.classical(data)
        if model.has_maximum:
            fit = MLFit(model.maximize())
    else:
        raise InputError("identifiability needs a fit, or a data set and one hypothesis.")
    if (design := (fit.model if fit else model).summary.design) is None:
        raise Unsupported(
            f"The design of {(fit or model).label} is not known, so neither is its rank. Use sensitivity."
        )
    findings, draws = (fit.findings, fit.rows) if fit else (model.list_findings({}), {})

    if fit:
        reported_rows = [
            row
            for row, quantity in fit.quantity_by_row.items()
            if not (quantity.minor or quantity.scale is Scale.COUNT)
        ]
        notes = {
            row: fit.notes(row) for row in sorted(reported_rows, key=lambda row: not fit.quantity_by_row[row].parameter)
        }
    else:
        notes = {
            row: [finding.note for finding in findings if finding.note and row in finding.about]
            for row in design.parameters
        }
    rows = {
        row: (Note.UNIDENTIFIABLE not in row_notes, np.median(draws.get(row, np.nan)), join_notes(row_notes))
        for row, row_notes in notes.items()
    }
    slopes_identifiable = not (
        fit and "beta" in fit.quantities and fit.quantities["beta"].rows.keys() & design.undetermined
    )
    traits = model.data.traits if len(model.data.traits) > 1 else ("",)
    for second_regime, first_regime in (
        combinations(regimes, 2) if len(regimes := model.histories.regimes) <= MAX_CONTRAST_REGIMES else ()
    ):
        for name, trait in product(("theta", "expected_tip"), traits):
            first_row, second_row = (
                format_row_name(name, ", ".join(filter(None, [regime, trait])))
                for regime in (first_regime, second_regime)
            )
            if first_row in draws:
                is_identifiable = (
                    design.determines({first_row: 1, second_row: -1}) if name == "theta" else slopes_identifiable
                )
                difference = np.median(draws[first_row] - draws[second_row])
                rows[f"{first_row} - {second_row}"] = (
                    is_identifiable,
                    difference,
                    "" if is_identifiable else Note.UNIDENTIFIABLE.value,
                )
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["identifiable", "estimate", "note"])
    table["identifiable"] &= table.estimate.notna() | (fit is None)
    table["estimate"] = table.estimate.where(table.identifiable)
    return Identifiability((fit or model).label, model, table, design.rank, findings, fit.warnings if fit else [])
