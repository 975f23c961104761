"""Maximum-likelihood fits. Nothing here imports PyMC or ArviZ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.capabilities import Maximum
from ou_pymc.core.draws import MEMBER, Draws, draw_members
from ou_pymc.core.findings import Finding, Note
from ou_pymc.core.intervals import get_interval_levels
from ou_pymc.core.types import Bindable
from ou_pymc.display import Part
from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.inference.estimate import Estimate, bind_hypotheses, join_notes
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset

MIN_AICC_IMPROVEMENT = 6  # for preferring the fit with tip noise


def compute_aicc(loglik: Any, k: Any, n: Any) -> Any:
    """AICc for `k` parameters and `n` observations; infinite if `n` <= `k` + 1."""
    with np.errstate(divide="ignore"):
        return -2 * loglik + 2 * k + np.divide(2 * k * (k + 1), np.maximum(n - k - 1, 0))


def _count_observations(data: Dataset) -> int:
    """The number of observations in the likelihood: species, or measurements if there are replicates."""
    return data.n if data.counts is None else int(data.counts[data.observed].sum())


@dataclass(frozen=True, eq=False, repr=False)
class MLFit(Estimate):
    """The maximum of the likelihood of one hypothesis on one data set.

    Attributes
    ----------
    loglik, aicc, bic : the maximum, and the information criteria. Both count every measurement if there are
        replicates. With several traits, AICc counts the values that are present and BIC the species.
    joint_loglik : with predictors that are tracked or have errors or missing values, the maximized joint log-density
        of the trait and those predictors. `loglik` is then the trait's conditional log-density at that maximum.
    k : the number of identifiable parameters, excluding those of such predictors.
    params : the estimates, as `loglik` and `simulate` take them.
    boundary : the parameters whose maximum is at a bound, and which bound.
    """

    maximum: Maximum
    name: str = ""

    prior_only = False

    @property
    def model(self) -> Model:  # type: ignore[override]
        """The hypothesis on these data."""
        return self.maximum.model

    @property
    def loglik(self) -> float:
        """The log-likelihood at the maximum: that of the trait given any predictors."""
        return self.maximum.loglik

    @property
    def joint_loglik(self) -> float:
        """`loglik` plus the log-density of the modelled predictors."""
        return self.maximum.joint_loglik

    @property
    def params(self) -> dict[str, Any]:
        """The parameters at the maximum, as `loglik` and `simulate` of the hypothesis take them."""
        return self.maximum.params

    @property
    def k(self) -> int:
        """The number of identifiable parameters."""
        return self.maximum.k

    @property
    def aicc(self) -> float:
        """AICc for `k` parameters and `n` observations; infinite if `n` <= `k` + 1."""
        return float(compute_aicc(self.loglik, self.k, sum(map(_count_observations, self.data.each))))

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, by the number of species or of their replicates. Lower is better."""
        return -2 * self.loglik + self.k * math.log(_count_observations(self.data))

    @property
    def member_weights(self) -> np.ndarray:
        return self.maximum.member_weights

    @property
    def draws(self) -> Draws:
        return self.maximum.draws

    def thinned(self, size: int) -> Draws:
        """The estimate `size` times, each with a tree or painting drawn by its weight."""
        members = draw_members(np.tile(self.member_weights, (size, 1)), np.random.default_rng(0))
        return {**super().thinned(size), MEMBER: members}

    @property
    def boundary(self) -> dict[str, str]:
        """For each parameter whose maximum is at a bound of the search, the side of that bound."""
        return {limit.about[0]: limit.side for limit in self.maximum.limits}

    @cached_property
    def findings(self) -> list[Finding]:
        return [*self.maximum.limits, *self.model.list_findings(self.quantities), *self._list_member_findings()]

    def summary(self) -> pd.DataFrame:
        """Every quantity at the maximum. One that the data cannot identify has no value."""
        notes = {row: self.notes(row) for row in self.rows}
        estimates = [np.nan if Note.UNIDENTIFIABLE in notes[row] else values[0] for row, values in self.rows.items()]
        return pd.DataFrame({"estimate": estimates, "note": map(join_notes, notes.values())}, list(notes))

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals. An endpoint that the data do not constrain is the parameter's bound.

        With multiple traits they are approximated from the likelihood's curvature at its maximum.
        """
        if prob not in self._intervals:
            self._intervals[prob] = self.maximum.compute_intervals(
                NormalDist().inv_cdf(get_interval_levels(prob)[1]) ** 2 / 2
            )
        return self._intervals[prob].copy()

    @cached_property
    def _intervals(self) -> dict[float, pd.DataFrame]:
        return {}

    def ranges(self) -> pd.DataFrame:
        return self.intervals()

    def surface(self, eta: Any = None, phi: Any = None) -> pd.DataFrame:
        """The profile log-likelihood relative to its maximum, over `eta` (columns) and `phi` (rows).

        At each eta the optima take their maximum-likelihood values, and phi determines sigma2.
        """
        if "phi" not in self.rows:
            raise InputError("eta and phi need OU with two or more optima, one alpha and one sigma2. Fit one.")
        eta = np.geomspace(0.1, 10, 41) * np.clip(self.rows["eta"], 0.1, 100) if eta is None else np.asarray(eta, float)
        phi = np.geomspace(0.2, 5, 41) * np.clip(self.rows["phi"], 0.1, 100) if phi is None else np.asarray(phi, float)
        return pd.DataFrame(
            self.maximum.compute_surface(eta, phi), pd.Index(phi, name="phi"), pd.Index(eta, name="eta")
        )

    @cached_property
    def with_noise(self) -> MLFit | None:
        """The fit with tip noise, if `noise` was unspecified and it lowers AICc by more than 6; otherwise None."""
        model = self.model.with_noise()
        noisy_fit = None if model is None else MLFit(model.maximize())
        return noisy_fit if noisy_fit and noisy_fit.aicc < self.aicc - MIN_AICC_IMPROVEMENT else None

    def parts(self, history: bool = True) -> list[Part]:
        table, messages = self.summary(), []
        if noisy_fit := self.with_noise:
            table = table.reindex(list(noisy_fit.rows)).fillna({"note": ""})
            limits = [finding for finding in noisy_fit.findings if finding.note]
            has_note = [bool(noisy_fit.notes(row)) for row in noisy_fit.rows]
            table.insert(1, "with noise", noisy_fit.summary().estimate.mask(has_note))
            prefix = f"With noise at the tips the fit is clearly better (AICc {noisy_fit.aicc:.1f})"
            if limits:
                messages.append(
                    f"{prefix}, so do not rely on the estimates without it: use noise=True, or ou.fit. That fit does "
                    f"not determine the estimates that are left blank. {' '.join(limit.message for limit in limits)}"
                )
            else:
                messages.append(f"{prefix}, so prefer those estimates: use noise=True, or ou.fit.")
        return [
            f"{self.label} for {self.data.label} in {self.data.n:,} species, by maximum likelihood",
            f"Log-likelihood {self.loglik:.3f} with {self.k} parameters: AICc {self.aicc:.1f}, BIC {self.bic:.1f}.",
            *self._describe_model(history),
            *self._abridge_summary(table),
            *messages,
            *(finding.message for finding in self.findings),
        ]


def fit_ml(data: Dataset, hypothesis: Bindable | Mapping[str, Bindable]) -> Any:
    """Fit by maximum likelihood. No starting value is needed.

    Parameters
    ----------
    data : the trait and its tree, from `load`.
    hypothesis : one, such as `OU("diet")`, or a dict of them by name.

    Returns
    -------
    An `MLFit`, or a dict of them for a dict.
    """
    fits = {}
    for name, model in bind_hypotheses(data, hypothesis, classical=True).items():
        with prefix_errors(name):
            fits[name] = MLFit(model.maximize(), str(name))
    return fits if isinstance(hypothesis, Mapping) else fits[""]
