"""The summary of a `Custom` model: the user's variables, and the standard quantities of an OU process."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from ou_pymc.core.draws import Draws, Quantity, Sample, Scale
from ou_pymc.core.findings import Finding
from ou_pymc.core.outline import IgnoredStandardErrors, Outline
from ou_pymc.display import format_list
from ou_pymc.kernels.scalar.process import get_parameter_indices
from ou_pymc.kernels.scalar.simulate import compute_regime_means
from ou_pymc.likelihoods.base import Chains
from ou_pymc.processes.base import ROOT_DESCRIPTIONS
from ou_pymc.processes.mean_reversion import (
    ALPHA_PARAMETERIZATIONS,
    derive_reversion_quantities,
    list_half_life_findings,
)
from ou_pymc.summaries.base import Summary
from ou_pymc.summaries.findings import list_distant_optimum_findings
from ou_pymc.summaries.matrices import compute_stationary_covariance, derive_process_quantities

MAX_EXAMINED_COMPONENTS = 20  # of one variable


class CustomSummary(Summary):
    """For one trait."""

    @property
    def outline(self) -> Outline:
        assert self.model.spec.outline
        return self.model.spec.outline

    @property
    def description(self) -> str:
        outline = self.outline
        process = "an Ornstein-Uhlenbeck process" if outline.has_mean_reversion else "Brownian motion"
        sentences = [f"{self.model.process.description}, in which the trait follows {process}."]
        sentences.append(ROOT_DESCRIPTIONS[outline.root])
        if outline.others:
            sentences.append(f"Its evidence is that of the trait given {format_list(outline.others)}.")
        return " ".join(sentences)

    @property
    def optimum_name(self) -> str | None:
        if not self.outline.has_mean_reversion or self.outline.forms["theta"] == "branch":
            return None
        return "theta" if self.outline.theta_is_optimum else "optimum"

    def derive_quantities(self, draws: Draws) -> dict[str, Quantity]:
        """The user's variables, and then the standard quantities whose names they do not take."""
        variables = {name: self._build_variable(name, draws[name]) for name in self.outline.axes}
        standard, optimum_name = self.derive_standard_quantities(draws), str(self.optimum_name)
        if "theta" in standard and optimum_name not in variables:
            variables[optimum_name] = replace(standard["theta"], name=optimum_name)
        return variables | {name: each for name, each in standard.items() if name not in (*variables, "theta")}

    def _build_variable(self, name: str, values: np.ndarray) -> Quantity:
        axes, scale = self.outline.axes[name], Scale.LOG if name in self.outline.positive else Scale.LINEAR
        is_free, is_headline = name in self.outline.priors, name in ("theta", "half_life", "sigma2")
        if not axes:
            return Quantity(name, values, scale=scale, parameter=is_free, headline=is_headline)
        labels = tuple(map(", ".join, product(*(labels for _, labels in axes))))
        values, regimes = values.reshape(len(values), -1), self.model.histories.regimes
        if sorted(labels) == sorted(regimes):  # The other quantities have the painting's order.
            values, labels = values[:, list(map(labels.index, regimes))], regimes
        dim = "regime" if labels == regimes else ", ".join(dim for dim, _ in axes)
        is_minor = len(labels) > MAX_EXAMINED_COMPONENTS
        return Quantity(name, values, dim, labels, scale, is_free, is_minor, is_headline and not is_minor)

    def derive_standard_quantities(self, draws: Draws) -> dict[str, Quantity]:
        model, histories = self.model, self.model.histories
        if not self.outline.has_mean_reversion:
            return {}
        chains = model.build_chains(draws)
        alpha, sigma2, theta = (self._read_role(role, chains.draws.p) for role in ("alpha", "sigma2", "theta"))
        quantities = {"theta": theta} if theta else {}
        if histories.paintings:
            means = self._compute_regime_means(chains) + self.compute_mean_offsets(draws)
            quantities["expected_tip"] = Quantity("expected_tip", means, "regime", histories.regimes)
        if alpha and sigma2:
            quantities |= derive_reversion_quantities(alpha, sigma2, theta, histories.height)
        elif alpha:  # Its restatements do not depend on sigma2.
            restatements = derive_reversion_quantities(alpha, alpha, None, histories.height)
            quantities |= {name: restatements[name] for name in ALPHA_PARAMETERIZATIONS}
        return quantities

    def compute_mean_offsets(self, draws: Draws) -> np.ndarray:
        """Return the mean offset over the observed species, (draws, 1, ...)."""
        tips = np.flatnonzero(self.model.data.observed)
        return self.model.likelihood.compute_tip_effects(draws, tips)[0].mean(1, keepdims=True)

    def _read_role(self, role: str, p: np.ndarray) -> Quantity | None:
        """One of the process's parameters, unless it varies by branch."""
        form, regimes = self.outline.forms[role], self.model.histories.regimes
        if form == "branch":
            return None
        values = p[:, get_parameter_indices(role, self.model.parameters.kernel_process.regimes)]
        if self.outline.by_branch:
            values = values[:, np.unique(self.outline.painting.segment_regime, return_index=True)[1]]
        if role == "theta":
            return Quantity(role, values, "regime", regimes, headline=True)
        if form == "regime":
            return Quantity(role, values, "regime", regimes, Scale.LOG, headline=role == "sigma2")
        return Quantity(role, values[:, 0], scale=Scale.LOG, headline=role == "sigma2")

    def _compute_regime_means(self, chains: Chains) -> np.ndarray:
        """Return the mean over each regime's species, (draws, regimes); NaN for a regime without any."""
        means, painting = compute_regime_means(chains.likelihood_data, chains.draws), self.outline.painting
        if not self.outline.by_branch:
            return means
        tip_segments = np.flatnonzero(~np.isnan(means[0]))  # The kernels have a regime for each segment.
        is_in_regime = painting.segment_regime[tip_segments, None] == np.arange(len(painting.regimes))
        return means[:, tip_segments] @ is_in_regime / np.where(is_in_regime.any(0), is_in_regime.sum(0), np.nan)

    def list_data_findings(self) -> list[Finding]:
        traits = self.outline.ignored_se
        return [IgnoredStandardErrors((), self.model.label, traits)] if traits else []

    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None) -> list[Finding]:
        if sample is None:
            return []
        model, outline, optimum_name = self.model, self.outline, self.optimum_name
        standard, findings = self.derive_standard_quantities(sample.draws), self.list_data_findings()
        if "half_life" in standard and np.ptp(standard["alpha"].values):
            extrapolated = (str(optimum_name),) if model.histories.paintings or outline.has_shifts else ()
            unrelated = {"alpha", "sigma2"} & (outline.axes.keys() - set(outline.positive))
            findings += [
                replace(finding, about=tuple(row for row in finding.about if row not in unrelated))
                for finding in list_half_life_findings(standard, model.data, model.histories.height, extrapolated)
            ]
        if optimum_name and not self.compute_offsets(sample.draws)[model.data.observed].any():
            findings += list_distant_optimum_findings(model, quantities[optimum_name].rows)
        return findings


class MultivariateCustomSummary(CustomSummary):
    def derive_standard_quantities(self, draws: Draws) -> dict[str, Quantity]:
        model, likelihood, regimes = self.model, self.model.multivariate_likelihood, self.model.histories.regimes
        matrices = likelihood.compute_matrices(draws)
        axes = {"regime": regimes, "trait": model.data.traits}
        quantities = {}
        if self.outline.has_mean_reversion:
            quantities["theta"] = Quantity.from_axes("theta", matrices.theta, axes, headline=True)
        if self.outline.has_mean_reversion and model.histories.paintings:
            means = likelihood.compute_regime_means(model, draws) + self.compute_mean_offsets(draws)
            quantities["expected_tip"] = Quantity.from_axes("expected_tip", means, axes)
        height = model.histories.height
        return quantities | derive_process_quantities(
            matrices, model.data.traits, regimes, height, self.outline.has_mean_reversion
        )

    def compute_scatter(self, draws: Draws) -> np.ndarray | None:
        matrices = self.model.multivariate_likelihood.compute_matrices(draws)
        return (
            compute_stationary_covariance(matrices.alpha, matrices.sigma2).mean(1) + matrices.noise
            if self.outline.has_mean_reversion
            else None
        )

    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None) -> list[Finding]:
        model, findings = self.model, self.list_data_findings()
        standard = self.derive_standard_quantities(sample.draws) if sample and self.outline.has_mean_reversion else {}
        if standard and np.ptp(standard["half_life"].values, axis=0).any():
            findings += list_half_life_findings(standard, model.data, model.histories.height, (str(self.optimum_name),))
        return findings
