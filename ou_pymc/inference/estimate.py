"""The base class of Bayesian and maximum-likelihood fits."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, collect_rows, count_draws, select_draws
from ou_pymc.core.findings import FewMembers, Finding, Note
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import InputError, Unsupported, prefix_errors
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset

MAX_PRINTED_ROWS = 40  # Longer summaries are printed without their minor rows.
CORRELATIONS = {"evolutionary": "correlation", "stationary": "stationary_correlation", "noise": "noise_correlation"}


class Estimate(Result):
    """A hypothesis fitted to data, as parameter draws: a posterior sample, or one draw at the maximum."""

    model: Model
    prior_only: bool
    name: str

    @property
    def draws(self) -> Draws:
        """The parameters and latent variables by name, with a first axis of draws."""
        raise NotImplementedError

    @property
    def member_weights(self) -> np.ndarray:
        """The fraction of the averaged likelihood from each tree or painting."""
        raise NotImplementedError

    @property
    def findings(self) -> list[Finding]:
        """Diagnostics on the quantities that the data do not determine."""
        raise NotImplementedError

    def summary(self) -> pd.DataFrame:
        raise NotImplementedError

    def ranges(self) -> pd.DataFrame:
        """Each row's `estimate`, and its 95% interval from `lower` to `upper`."""
        raise NotImplementedError

    def thinned(self, size: int) -> Draws:
        """`size` evenly spaced draws, with repeats if the fit has fewer."""
        return select_draws(self.draws, np.arange(size) * count_draws(self.draws) // size)

    def require_posterior(self, what: str) -> None:
        if self.prior_only:
            raise InputError(f"A prior-only run has not seen the data, which {what} needs. Fit without prior_only.")

    @property
    def warnings(self) -> list[str]:
        """Messages to display wherever this fit is shown."""
        return []

    @property
    def converged(self) -> bool:
        """Whether the estimates can be used. If not, `warnings` says why."""
        return not self.warnings

    @property
    def data(self) -> Dataset:
        """The data set that was fitted."""
        return self.model.data

    @property
    def hypothesis(self) -> Any:
        """The hypothesis that was fitted."""
        return self.model.hypothesis

    @property
    def label(self) -> str:
        """The name that the user gave the hypothesis, or else the model's label."""
        return self.name or self.model.label

    def named(self, name: str) -> Self:
        """The same fit under `name`, sharing its cached results."""
        if name == self.label:
            return self
        renamed = copy(self)
        vars(renamed)["name"] = name
        return renamed

    @property
    def shift_search(self) -> Any:
        """The `ShiftMap`, or None if the model has no latent shifts."""
        return None

    @cached_property
    def quantities(self) -> dict[str, Quantity]:
        return self.model.derive_quantities(self.draws)

    @cached_property
    def rows(self) -> dict[str, np.ndarray]:
        """The draws of each row of the summary."""
        return collect_rows(self.quantities)

    @cached_property
    def quantity_by_row(self) -> dict[str, Quantity]:
        return {row: quantity for quantity in self.quantities.values() for row in quantity.rows}

    @cached_property
    def effective_trees(self) -> float:
        """The effective number of trees or paintings: 1 / sum(`member_weights` ** 2)."""
        return float(1 / np.sum(self.member_weights**2))

    @property
    def undetermined(self) -> list[str]:
        """The rows that are structurally unidentifiable on this tree and painting."""
        return self.model.summary.list_undetermined()

    def correlations(self, kind: str = "evolutionary") -> pd.DataFrame:
        """A row for each pair of traits, with an `estimate` and its 95% interval from `lower` to `upper`.

        Parameters
        ----------
        kind : "evolutionary", of the traits' random changes; "stationary", of the traits about their optimum; or
            "noise", of the extra variance at the tips.
        """
        if kind not in CORRELATIONS:
            raise InputError(f"There are no {kind!r} correlations. Use one of {format_list(list(CORRELATIONS))}.")
        if (quantity := self.quantities.get(CORRELATIONS[kind])) is None or "pair" not in quantity.axes:
            raise Unsupported(f"{self.label} for {self.data.label} has no {kind} correlations.")
        regimes: list[tuple] = [(regime,) for regime in quantity.axes.get("regime", ())] or [()]
        cells = [(*regime, *pair) for regime in regimes for pair in combinations(self.data.traits, 2)]
        index = pd.MultiIndex.from_tuples(cells, names=["regime", "trait", "with"][-len(cells[0]) :])
        notes = [join_notes(["" if self.converged else Note.UNCONVERGED, *self.notes(row)]) for row in quantity.rows]
        return self.ranges().loc[list(quantity.rows)].assign(note=notes).set_axis(index)

    def principal_axes(self) -> pd.DataFrame:
        """For pull="symmetric" or "full", the eigenvectors of the median alpha, one per row, with their half-lives.

        A complex pair has a `period` of oscillation about the optimum, and its two rows span the plane of oscillation.
        """
        if "by" not in getattr(self.quantities.get("alpha"), "axes", ()):
            raise Unsupported(f"Under {self.label} the traits are themselves the axes. Use pull='symmetric' or 'full'.")
        alpha, traits, tables = self.quantities["alpha"], list(self.data.traits), {}
        matrices = np.median(alpha.values, axis=0).reshape(-1, len(traits), len(traits))
        for regime, matrix in zip(alpha.axes.get("regime", [""]), matrices, strict=True):
            eigenvalues, eigenvectors = np.linalg.eig(matrix)
            eigenvectors = np.where(eigenvalues.imag < 0, eigenvectors.imag, eigenvectors.real)
            eigenvectors /= np.linalg.norm(eigenvectors, axis=0) * np.sign(
                eigenvectors[np.abs(eigenvectors).argmax(0), range(len(traits))]
            )
            periods = (
                {"period": 2 * np.pi / np.abs(np.where(eigenvalues.imag, eigenvalues.imag, np.nan))}
                if eigenvalues.imag.any()
                else {}
            )
            table = pd.concat(
                [
                    pd.DataFrame({"half_life": np.log(2) / eigenvalues.real} | periods),
                    pd.DataFrame(eigenvectors.T, columns=traits),
                ],
                axis=1,
            )
            tables[regime] = table.iloc[np.argsort(eigenvalues.real)].set_axis(
                [f"axis {i + 1}" for i in range(len(traits))]
            )
        return pd.concat(tables) if len(tables) > 1 else tables[""]

    def notes(self, *rows: str) -> list[Note]:
        """The distinct notes of the findings that concern any of `rows`."""
        names = {*rows, *(self.quantity_by_row[row].name for row in rows if row in self.quantity_by_row)}
        return list(
            dict.fromkeys(
                finding.note for finding in self.findings if finding.note and names.intersection(finding.about)
            )
        )

    def _list_member_findings(self) -> list[Finding]:
        histories = self.model.histories
        if len(histories.members) == 1 or self.effective_trees >= FewMembers.MIN_EFFECTIVE_COUNT:
            return []
        member_kind = "paintings" if len(histories.paintings) > len(histories.trees) else "trees"
        return [FewMembers((), member_kind, self.effective_trees, len(histories.members))]

    def _abridge_summary(self, table: pd.DataFrame) -> list[Part]:
        """`table` for printing: without its minor rows if it has more than `MAX_PRINTED_ROWS`."""
        major_rows = table[
            [row not in self.quantity_by_row or not self.quantity_by_row[row].minor for row in table.index]
        ]
        if len(table) <= MAX_PRINTED_ROWS or len(major_rows) == len(table):
            return [table]
        return [major_rows, f"summary() has {len(table) - len(major_rows)} more rows."]

    def _describe_model(self, include_history: bool) -> list[Part]:
        """Describe the model, the data and, if `include_history`, the regime history."""
        sentences = [self.model.summary.description, self.model.summary.describe_history() if include_history else ""]
        if (member_count := len(self.model.histories.members)) > 1:
            sentences.append(f"In effect {self.effective_trees:.1f} of the {member_count:,} carry the average.")
        if log_traits := [trait.trait for trait in self.data.each if trait.log]:
            sentences.append(
                f"Values {'' if self.data.log else f'of {format_list(log_traits, 20)} '}are on the natural log scale."
            )
        return [" ".join(filter(None, sentences))]


def join_notes(notes: Iterable[str]) -> str:
    return "; ".join(filter(None, notes))


def bind_hypotheses(data: Dataset, hypothesis: Any, guided: bool = True, classical: bool = False) -> dict[str, Model]:
    """Bind each hypothesis to `data`, by name. A single hypothesis has the name ""."""
    hypotheses = hypothesis if isinstance(hypothesis, Mapping) else {"": hypothesis}
    for candidate in hypotheses.values():
        if isinstance(candidate, type) or not hasattr(candidate, "bind"):
            hint = "ou.Custom(build) for a model of your own" if callable(candidate) else "a dict of them by name"
            raise InputError(f"{candidate!r} is not a hypothesis. Give one such as ou.OU(), or {hint}.")
    models = {}
    for name, candidate in hypotheses.items():
        with prefix_errors(name):
            candidate = candidate.share_predictor_model(data, hypotheses.values())
            models[name] = candidate.classical(data, guided) if classical else candidate.bind(data, guided)
    return models
