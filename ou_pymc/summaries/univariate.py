"""The summary of a univariate model with declared parameters."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.capabilities import RegressionLines, ShiftMap
from ou_pymc.core.draws import Draws, Quantity, Sample
from ou_pymc.core.findings import Finding
from ou_pymc.display import format_list
from ou_pymc.kernels.scalar.simulate import simulate_tips
from ou_pymc.layout import encode_regimes
from ou_pymc.likelihoods.lines import compute_expected_lines, get_regime_slopes
from ou_pymc.summaries.base import thin_for_offsets
from ou_pymc.summaries.declared import DeclaredSummary
from ou_pymc.summaries.design import Design
from ou_pymc.summaries.findings import list_identifiability_findings


class UnivariateSummary(DeclaredSummary):
    @property
    def description(self) -> str:
        spec, predictors, tracks = self.model.spec, self.model.terms, self.model.hypothesis.tracks
        sentences = [spec.process.description]
        if spec.noisy:
            sentences.append("An extra variance at the tips is estimated.")
        if spec.step:
            sentences.append(
                f"{spec.data.trait} is rounded to steps of {spec.step:g}, so each species' error is at least that of "
                "the rounding."
            )
        sentences += self.describe_predictors()
        if tracks:
            sentences.append(
                f"The optimum moves with {format_list(tracks, 20)}, and the trait lags behind: beta is the optimal "
                "slope, and the evolutionary slope is the one that species show."
            )
        if predictors.latent:
            noise = ", with an extra variance at the tips" if spec.noisy_predictors else ""
            sentences.append(
                f"The true values of {format_list(predictors.factors[: predictors.latent], 9)} follow Brownian "
                f"motion{noise}, and "
                "any standard errors and gaps are allowed for. Every score is that of the trait given the predictors."
            )
        if predictors.conditioned:
            conditioned = format_list(
                predictors.factors[predictors.latent - predictors.conditioned : predictors.latent], 9
            )
            sentences.append(
                f"The expected value of {conditioned} depends on {format_list(list(predictors.covariates), 9)}."
            )
        return " ".join(sentences)

    @property
    def response(self) -> str:
        return super().response if self.model.data.counts is None else "every replicate"

    @cached_property
    def design(self) -> Design:
        """A sampled history is represented by its reconstruction."""
        return Design.from_model(self.model.reconstructed)

    def get_joint_row(self, row: str, trait: int) -> str:
        return row

    def derive_quantities(self, draws: Draws) -> dict[str, Quantity]:
        return self.model.process.derive_quantities(self.model, draws)

    def list_design_findings(self) -> list[Finding]:
        return list_identifiability_findings(self.model.reconstructed, self.design)

    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None) -> list[Finding]:
        return self.model.process.list_structural_findings(self.model) + super().list_findings(quantities, sample)

    def compute_lines(self, draws: Draws, shifts: ShiftMap | None = None) -> RegressionLines | None:
        model = self.model
        if not model.terms.labels:
            return None
        if model.spec.events:
            return self._compute_clade_lines(draws, shifts)
        groups, optimal = model.histories.first.tip_regimes.to_numpy(), None
        if self.optimum_name:
            optimal = np.concatenate([draws["theta"][..., None], get_regime_slopes(model, draws)], -1)
        return RegressionLines(
            model.terms, model.histories.regimes, groups, compute_expected_lines(model, draws), optimal
        )

    def _compute_clade_lines(self, draws: Draws, shifts: ShiftMap | None) -> RegressionLines:
        model = self.model
        groups = shifts.painting(0.5).tip_regimes if shifts else model.histories.first.tip_regimes
        indicators = pd.get_dummies(groups[model.data.observed], dtype=float)
        weights = (indicators / indicators.sum()).to_numpy()
        zeros = np.zeros(model.likelihood.likelihood_data.forest.sizes[0])

        def compute_group_means(likelihood_data: Any, chain_draws: Any) -> np.ndarray:
            means = np.empty((len(chain_draws.p), model.data.n))
            for index, row in enumerate(means):
                simulate_tips(likelihood_data.process, likelihood_data.forest, chain_draws, index, zeros, row)
            return means @ weights

        lines = compute_expected_lines(model, draws, compute_group_means)
        return RegressionLines(model.terms, tuple(indicators.columns), groups.to_numpy(), lines, None)

    def compute_offsets(self, draws: Draws) -> np.ndarray:
        """Return each tip's effect of the direct predictors, at the expected slopes of its regime."""
        lines, direct_count = self.compute_lines(thin_for_offsets(draws)), self.model.terms.direct
        if lines is None:
            return np.zeros(self.model.data.tree.num_tips)
        slopes = np.nan_to_num(lines.expected[..., 1 : 1 + direct_count]).mean(0)
        predictors = self.model.univariate_parameters.predictor_table[:direct_count]
        return np.sum(slopes[encode_regimes(lines.groups, lines.names)].T * predictors, axis=0)
