"""The base class of summaries of models with declared parameters."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ou_pymc.core.draws import Draws, Quantity, Sample
from ou_pymc.core.findings import Finding, MostlyPrior
from ou_pymc.core.types import ModelWithoutPrior
from ou_pymc.display import format_list
from ou_pymc.kernels.prior import BETA, CUSTOM_FAMILY
from ou_pymc.summaries.base import Summary
from ou_pymc.summaries.design import MEAN_ROLES
from ou_pymc.summaries.findings import list_discrete_trait_findings, list_distant_optimum_findings

MAX_SD_RATIO = 0.85  # of posterior to prior, above which a parameter is reported as mostly prior


class DeclaredSummary(Summary):
    """Each trait's part follows from its marginal model, which for one trait is the model itself."""

    @abstractmethod
    def list_design_findings(self) -> list[Finding]:
        """The findings that no values of the traits could change."""

    @abstractmethod
    def get_joint_row(self, row: str, trait: int) -> str:
        """The row of this summary that corresponds to `row` in the summary of one trait."""

    @property
    def optimum_name(self) -> str | None:
        return "theta" if "theta" in self.model.marginals[0].univariate_parameters.layout else None

    def describe_predictors(self) -> list[str]:
        predictors = self.model.hypothesis.predictors
        return [f"The tips' mean depends directly on {format_list(predictors, 20)}."] if predictors else []

    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None) -> list[Finding]:
        model = self.model
        findings = [
            *self.list_design_findings(),
            *(each for trait in model.data.each for each in list_discrete_trait_findings(trait)),
        ]
        if quantities:
            findings += model.process.list_estimate_findings(model, quantities)
        if "theta" in quantities and not model.terms.labels:
            rows, trait_count = list(quantities["theta"].rows.items()), len(model.marginals)
            for trait, marginal in enumerate(model.marginals):
                findings += list_distant_optimum_findings(marginal, dict(rows[trait::trait_count]))
        return findings if sample is None else findings + list(self._iterate_mostly_prior(sample, findings))

    def _iterate_mostly_prior(self, sample: Sample, findings: Iterable[Finding]) -> Iterator[Finding]:
        """The parameters whose default prior the data barely narrow, unless one of `findings` covers them."""
        parameters, covered = self.model.declared_parameters, {name for finding in findings for name in finding.about}
        for (name, i, variable), u in zip(
            parameters.priors.free, parameters.compute_coordinates(sample.draws).T, strict=True
        ):
            declaration = parameters.layout[name].spec
            if declaration.is_predictor_parameter or variable.family in (CUSTOM_FAMILY, BETA) or not declaration.forms:
                continue
            row = parameters.get_row(name, i)
            if u.std() > MAX_SD_RATIO * variable.sd and not covered & {name, row}:
                restatements = self.model.process.list_restatements(parameters.get_base_name(name))
                yield MostlyPrior((row, *(parameters.get_row(name, i, quantity) for quantity in restatements)))

    def compute_regime_values(self, draws: Draws) -> dict[str, np.ndarray] | None:
        if not self.properties.is_surrogate:
            return super().compute_regime_values(draws)
        model = self.model
        regimes = sorted({model.hypothesis.groups[name] for name in model.data.species})
        slopes = model.derive_quantities(draws)["beta"].values
        slopes = slopes.reshape(len(slopes), len(model.terms.labels), -1)
        constants = dict(zip(model.terms.labels, slopes.swapaxes(0, 1), strict=True))
        return {name: constants.get(f"regime {name}", 0 * slopes[:, 0]) for name in regimes}  # 0 for the reference

    def explain_missing_prediction(self, species: str) -> str:
        predictors, tip = self.model.terms, self.model.data.tree.tips.index(species)
        values = predictors.table(predictors.values)[:, tip]
        if missing := [label for label, value in zip(predictors.labels, values, strict=True) if np.isnan(value)]:
            return f"it has no usable {format_list(missing)}"
        return f"no measured species is in its regime, {self.model.histories.first.tip_regimes[species]}"

    def remove_level_priors(self) -> dict[str, ModelWithoutPrior]:
        model, hypothesis, variants = self.model, self.model.hypothesis, {}
        for parameters in (marginal.univariate_parameters for marginal in model.marginals):
            for name in parameters.spec.hypothesis.priors:
                if name not in parameters.layout or parameters.layout[name].spec.role not in MEAN_ROLES:
                    continue
                location, traits = parameters.priors.describe_intercept(name), range(len(model.marginals))
                remedy = "Centre the predictors if you meant it for a typical species."
                rows = [self.get_joint_row(row, trait) for row in parameters.layout[name].rows for trait in traits]
                priors = {other: prior for other, prior in hypothesis.priors.items() if other != name}
                variant = model.with_hypothesis(replace(hypothesis, priors=priors))
                variants[name] = ModelWithoutPrior(variant, rows, location and f"That prior is on {location}. {remedy}")
        return variants
