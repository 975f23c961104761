"""Identifiability findings on the tips' means, from the design and from the estimates."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ou_pymc.core.draws import format_row_name, get_quantity_name
from ou_pymc.core.findings import Finding, Note
from ou_pymc.display import format_list, format_number
from ou_pymc.kernels.methods import ERROR, VALUE
from ou_pymc.likelihoods.lines import compute_expected_lines
from ou_pymc.phylo import Dataset
from ou_pymc.summaries.design import Design, list_unobserved_regimes

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


@dataclass(frozen=True)
class Unidentifiable(Finding):
    undetermined_rows: tuple[str, ...]
    rank: int
    parameters: int
    advice: str
    has_expected_tips: bool  # whether identifiable expected tip values can be reported instead

    kind = Note.UNIDENTIFIABLE

    @property
    def message(self) -> str:
        alternative = " Each regime's expected tip value, and differences between those, are identifiable."
        traits = f" of {format_list(self.traits, 20)}" if self.traits else ""
        subject = (
            f"{format_list(self.undetermined_rows, 8)}{traits} {'is' if len(self.undetermined_rows) == 1 else 'are'}"
        )
        return (
            f"{subject} unidentifiable: different values give exactly the same likelihood (the "
            f"design has rank {self.rank} for {self.parameters} parameters), so the data do not choose among them. "
            f"{self.advice}.{alternative if self.has_expected_tips else ''}"
        )


@dataclass(frozen=True)
class NoSpecies(Finding):
    regimes: tuple[str, ...]
    is_inherited: bool  # whether descendants carry information about an ancestral regime

    @property
    def note(self) -> Note:
        return Note.NO_VALUES if self.traits else Note.NO_SPECIES

    @property
    def message(self) -> str:
        regimes, advice = format_list(self.regimes), "Merge it with another regime unless it is the question."
        if self.traits:
            return f"No species in {regimes} has a value of {format_list(self.traits, 20)}. {advice}"
        qualifier = ", which is seen only through what descendants inherited from it" if self.is_inherited else ""
        return f"No measured species is in {regimes}{qualifier}. {advice}"


@dataclass(frozen=True)
class FarOutside(Finding):
    observed_min: float
    observed_max: float

    kind = Note.FAR_OUTSIDE

    @property
    def message(self) -> str:
        return (
            f"{format_list(self.about)}: far outside the observed values ({format_number(self.observed_min)} to "
            f"{format_number(self.observed_max)}). Read such an optimum as the direction of a trend that no species "
            "has completed."
        )


@dataclass(frozen=True)
class FewValues(Finding):
    trait: str
    values: int

    @property
    def message(self) -> str:
        return f"{self.trait} takes only {self.values} values. These models are not for a discrete trait."


def list_discrete_trait_findings(data: Dataset) -> list[Finding]:
    value_count = np.unique(data.values[data.observed]).size if data.step else data.n
    return [FewValues((), data.label, value_count)] if value_count <= min(3, data.n / 3) else []


def list_identifiability_findings(model: "Model", design: Design) -> list[Finding]:
    """Return the findings that hold for any trait values on this tree and painting."""
    findings = list[Finding]()
    if undetermined_rows := design.undetermined:
        advice = model.process.root_advice if "x0" in undetermined_rows else "Merge regimes or drop a predictor"
        has_identifiable_differences = all(
            design.determines({name: 1, undetermined_rows[0]: -1}) for name in undetermined_rows[1:] if name != "x0"
        )
        about = (*undetermined_rows, *(() if has_identifiable_differences else ("phi", "snr")))
        has_expected_tips = model.summary.properties.has_mean_reversion and bool(model.histories.paintings)
        derived = find_undetermined_lines(model, design) if has_expected_tips else []
        has_expected_tips &= not any(get_quantity_name(row) == "expected_tip" for row in derived)
        findings.append(
            Unidentifiable(
                (*about, *derived), tuple(undetermined_rows), design.rank, len(design.names), advice, has_expected_tips
            )
        )
    if unobserved_regimes := list_unobserved_regimes(model):
        names = [
            "expected_tip",
            *(name for name, entry in model.univariate_parameters.layout.items() if entry.spec.dims == ("regime",)),
        ]
        rows = [format_row_name(name, regime) for regime in unobserved_regimes for name in names]
        slopes = product(("beta", "expected_slope", "evolutionary_slope"), unobserved_regimes, model.terms.labels)
        rows += [format_row_name(name, f"{regime}, {label}") for name, regime, label in slopes]
        findings.append(NoSpecies(tuple(rows), tuple(unobserved_regimes), model.root != "none"))
    return findings


def find_undetermined_lines(model: "Model", design: Design) -> list[str]:
    """The rows of each regime's expected value and slopes that depend on an undetermined `beta`."""
    regimes, labels = model.histories.regimes, model.terms.labels
    if not any(get_quantity_name(row) == "beta" for row in design.undetermined):
        return []
    # Each regime's weights on the optima and the root, at alpha T = 1 as in the design.
    levels = [*model.univariate_parameters.layout["theta"].rows, "x0"]
    draws = model.univariate_parameters.layout.to_draws(
        np.zeros((len(levels), model.univariate_parameters.layout.size))
    )
    draws["alpha"] += 1 / model.histories.height
    draws["sigma2"] += 1
    draws["theta"], draws["x0"] = np.eye(len(levels))[:, :-1], np.eye(len(levels))[:, -1]
    weights = compute_expected_lines(model, draws)[..., 0].T

    def format_slope_row(name: str, regime: str, label: str) -> str:
        return format_row_name(name, f"{regime}, {label}" if model.hypothesis.slopes_by_regime else label)

    combinations = {}
    for regime, regime_weights in zip(regimes, weights, strict=True):
        combinations[format_row_name("expected_tip", regime)] = dict(zip(levels, regime_weights, strict=True))
        regime_weights = regime_weights[:-1] + regime_weights[-1] * (
            np.arange(len(regimes)) == model.histories.root_regime
        )
        for label in labels[: model.terms.direct] if model.hypothesis.slopes_by_regime else ():
            slopes = [format_slope_row("beta", other, label) for other in regimes]
            combinations[format_slope_row("expected_slope", regime, label)] = dict(
                zip(slopes, regime_weights, strict=True)
            )
        for label in labels[model.terms.direct :]:
            combinations[format_slope_row("evolutionary_slope", regime, label)] = {
                format_slope_row("beta", regime, label): 1
            }
    return [row for row, combination in combinations.items() if not design.determines(combination)]


def list_distant_optimum_findings(model: "Model", optima: Mapping[str, np.ndarray]) -> list[Finding]:
    """Flag optima whose median is outside the data by over half their range plus the largest standard error."""
    values = model.parameters.tips[VALUE]
    low, high, margin = values.min(), values.max(), 0.5 * np.ptp(values) + np.sqrt(model.parameters.tips[ERROR].max())
    distant_rows = tuple(row for row, draws in optima.items() if not low - margin < np.median(draws) < high + margin)
    return [FarOutside(distant_rows, float(low), float(high))] if distant_rows else []
