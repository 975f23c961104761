"""The summary of a multivariate model with declared parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from ou_pymc.core.draws import Draws, Quantity
from ou_pymc.core.findings import Finding
from ou_pymc.core.types import ModelProperties
from ou_pymc.display import format_list
from ou_pymc.summaries.declared import DeclaredSummary
from ou_pymc.summaries.design import Design
from ou_pymc.summaries.matrices import (
    MIN_VALUES_PER_PARAMETER,
    TooManyParameters,
    build_trait_axis,
    compute_stationary_covariance,
    derive_process_quantities,
)
from ou_pymc.summaries.univariate import UnivariateSummary

ALPHA_DESCRIPTIONS = {
    "shared": "All traits have the same half-life.",
    "each": "Each trait has its own half-life.",
    "symmetric": "The pull is a symmetric matrix, with a half-life along each of its principal axes.",
    "full": "The pull is any stable matrix, so that one trait can drag another.",
}


@dataclass(frozen=True, eq=False)
class JointDesign:
    """The block-diagonal design of the traits' `designs`. `get_joint_row` labels a row of one trait's."""

    designs: list[Design]
    get_joint_row: Callable[[str, int], str]

    def _join_rows(self, get_rows: Callable[[Design], list[str]]) -> list[str]:
        pairs = ((row, trait) for trait, design in enumerate(self.designs) for row in get_rows(design))
        return list(dict.fromkeys(self.get_joint_row(*pair) for pair in pairs))

    @property
    def parameters(self) -> list[str]:
        return self._join_rows(lambda design: design.parameters)

    @property
    def rank(self) -> int:
        return sum(design.rank for design in self.designs)

    @property
    def undetermined(self) -> list[str]:
        return self._join_rows(lambda design: design.undetermined)

    def determines(self, combination: Mapping[str, float]) -> bool:
        """A row that names no trait stands for that row of every trait."""
        return all(
            design.determines(
                {row: combination.get(self.get_joint_row(row, trait), combination.get(row, 0)) for row in design.names}
            )
            for trait, design in enumerate(self.designs)
        )


class MultivariateSummary(DeclaredSummary):
    @property
    def marginal_summaries(self) -> list[UnivariateSummary]:
        return [cast(UnivariateSummary, marginal.summary) for marginal in self.model.marginals]

    @property
    def description(self) -> str:
        model, hypothesis = self.model, self.model.hypothesis
        sentences = [model.process.description]
        if len(model.marginals) > 1:
            coupling = (
                "The traits change independently." if hypothesis.independent else "The traits' changes are correlated."
            )
            sentences = [model.process.description.replace("the trait", "each trait"), coupling]
            sentences += [ALPHA_DESCRIPTIONS[hypothesis.pull]] if self.properties.has_mean_reversion else []
        if model.spec.noisy:
            kind = "covariance" if model.multivariate_parameters.has_noise_matrix else "variance"
            sentences.append(f"An extra {kind} at the tips is estimated.")
        if rounded := [marginal.data.trait for marginal in model.marginals if marginal.spec.step]:
            sentences.append(f"The rounding of {format_list(rounded, 20)} is allowed for.")
        return " ".join([*sentences, *self.describe_predictors()])

    @cached_property
    def properties(self) -> ModelProperties:
        hypothesis = self.model.hypothesis
        base = replace(hypothesis, independent=False, **({"pull": "shared"} if hypothesis.pull != "shared" else {}))
        return super().properties._replace(
            has_independent_traits=hypothesis.independent and len(self.model.marginals) > 1, base_hypothesis=base
        )

    @property
    def citations(self) -> list[str]:
        is_multivariate_ou = len(self.model.marginals) > 1 and self.properties.has_mean_reversion
        return super().citations + ["The model for several traits follows Bartoszek et al. 2012."] * is_multivariate_ou

    @cached_property
    def design(self) -> JointDesign:
        return JointDesign([summary.design for summary in self.marginal_summaries], self.get_joint_row)

    def get_joint_row(self, row: str, trait: int) -> str:
        return self.model.multivariate_parameters.marginals.get_row(row, trait)

    def derive_quantities(self, draws: Draws) -> dict[str, Quantity]:
        model, likelihood, regimes = self.model, self.model.multivariate_likelihood, self.model.histories.regimes
        matrices, slots = likelihood.compute_matrices(draws), model.multivariate_parameters.first.layout
        trait_axis, quantities = build_trait_axis(model.data.traits), list[Quantity]()
        regime_axes, headline = {"regime": regimes} | trait_axis, {"parameter": True, "headline": True}
        if "theta" in slots:
            quantities.append(Quantity.from_axes("theta", matrices.theta, regime_axes, **headline))
        if self.properties.has_mean_reversion and model.histories.paintings:
            predictor_means = model.parameters.tips[2 * likelihood.trait_count :].mean(1)
            offsets = np.einsum("spt,p->st", matrices.beta, predictor_means)[:, None]
            means = likelihood.compute_regime_means(model, draws) + offsets
            quantities.append(Quantity.from_axes("expected_tip", means, regime_axes))
        if "trend" in slots:
            trends = matrices.theta[:, 0] / slots["trend"].spec.unit
            quantities.append(Quantity.from_axes("trend", trends, trait_axis, parameter=True))
        if "x0" in slots:
            quantities.append(Quantity.from_axes("x0", matrices.x0, trait_axis, parameter=True))
        if "beta" in slots:
            axes = {"predictor": model.terms.labels} | trait_axis
            quantities.append(Quantity.from_axes("beta", matrices.beta, axes, **headline))
        rates = derive_process_quantities(
            matrices, model.data.traits, regimes, model.histories.height, "alpha" in slots
        )
        return {quantity.name: quantity for quantity in quantities} | rates

    def compute_scatter(self, draws: Draws) -> np.ndarray:
        matrices = self.model.multivariate_likelihood.compute_matrices(draws)
        covariances = (
            compute_stationary_covariance(matrices.alpha, matrices.sigma2)
            if self.properties.has_mean_reversion
            else matrices.sigma2
        )
        return covariances.mean(1) + matrices.noise

    def list_design_findings(self) -> list[Finding]:
        """A finding of multiple traits is listed once. It names its traits unless it holds for all."""
        model, merged = self.model, dict[str, Finding]()
        for trait, summary in enumerate(self.marginal_summaries):
            for finding in summary.list_design_findings():
                previous = merged.get(finding.message, replace(finding, about=()))
                rows = (*previous.about, *(self.get_joint_row(row, trait) for row in finding.about))
                merged[finding.message] = replace(
                    finding, about=rows, traits=(*previous.traits, model.data.traits[trait])
                )
        findings = [replace(f, traits=()) if len(f.traits) == len(model.marginals) else f for f in merged.values()]
        parameter_count = len(model.declared_parameters.priors.free)
        if (
            value_count := int(model.multivariate_likelihood.is_present.sum())
        ) < MIN_VALUES_PER_PARAMETER * parameter_count:
            findings.insert(0, TooManyParameters((), parameter_count, value_count, model.data.n))
        return findings
