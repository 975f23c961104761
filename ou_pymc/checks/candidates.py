"""The fits that a comparison ranks: the user's fits, their variants with tip noise, and the neutral rivals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.checks.scores import ML_CRITERIA, get_support
from ou_pymc.checks.verdict import ModelRanking
from ou_pymc.core.types import STRONG_EVIDENCE
from ou_pymc.hypotheses.rivals import (
    bind_noisy_variant,
    build_noise_rivals,
    build_reversion_rivals,
    is_nested_bm_with_noise,
    is_same_process,
    is_unmerged_rival,
    match_predictor_models,
)
from ou_pymc.inference.ml import MLFit
from ou_pymc.model.model import Model


@dataclass
class CandidateFits:
    """`base_names` is as in `ModelRanking`.

    `collapsed` maps a hypothesis to the user's BM with tip noise (or `Lambda`) that outscores its noisy variant.
    """

    fits: dict[str, Any]
    criterion: str
    base_names: dict[str, str] = field(default_factory=dict)
    collapsed: dict[str, str] = field(default_factory=dict)

    @property
    def uses_ml(self) -> bool:
        return self.criterion in ML_CRITERIA

    def rank(self, unconverged: bool = False) -> ModelRanking:
        """Rank the prespecified fits that have a finite score and, unless `unconverged` is true, converged."""
        support = pd.Series(
            {
                name: get_support(fit, self.criterion)
                for name, fit in self.fits.items()
                if (unconverged or fit.converged) and not fit.model.histories.chosen_from_data
            },
            dtype=float,
        )
        properties = {name: fit.model.summary.properties for name, fit in self.fits.items()}
        unmerged = frozenset(name for name, fit in self.fits.items() if is_unmerged_rival(fit.model))
        return ModelRanking(properties, support[np.isfinite(support)], dict(self.base_names), unmerged)

    def get_models(self, ranking: ModelRanking, first: str) -> list[Model]:
        """The models in the order of `ranking`, with `first` moved to the front."""
        return [self.fits[name].model for name in sorted(ranking.order, key=lambda name: name != first)]

    def match_covariates(self) -> list[str]:
        """Refit, under the same name, each fit whose latent predictors lack another's covariates. Returns the names."""
        matched = match_predictor_models({name: fit.model for name, fit in self.fits.items()}, self.uses_ml)
        for name, model in matched.items():
            self.fits[name] = self._fit_like(name, model, name).named(name)
        return list(matched)

    def add_rivals(self) -> None:
        """Fit the missing neutral rivals of the leading model, and give every hypothesis the same noise options."""
        user_names = self.rank(unconverged=True).order
        noise_free = [name for name in user_names if getattr(self.fits[name].hypothesis, "noise", None) is False]
        self._add_noisy_variants([name for name in user_names if name not in noise_free], user_names)

        ranking = self.rank(unconverged=True)
        if leader := ranking.best():
            models = build_noise_rivals(self.get_models(ranking, leader), self.uses_ml)
            added = self._add_neutral_rivals(models, leader, user_names)
            # noise=False is overridden only where BM+noise would otherwise alter the verdict.
            if any(
                ranking.support[leader] - get_support(self.fits[name], self.criterion) < STRONG_EVIDENCE
                for name in added
            ):
                self._add_noisy_variants(
                    [name for name in noise_free if name not in self.base_names.values()], user_names
                )

        if not self.uses_ml and (ranking := self.rank()).supports_mean_reversion:
            leader = str(ranking.mean_reversion_pair[0])
            models = build_reversion_rivals(self.get_models(self.rank(unconverged=True), leader))
            added = self._add_neutral_rivals(models, leader, user_names)
            if surrogates := [name for name in added if self.fits[name].model.summary.properties.is_surrogate]:
                self.base_names |= dict.fromkeys(surrogates[1:], surrogates[0])

    def _add_noisy_variants(self, names: Sequence[str], user_names: Sequence[str]) -> None:
        """Keep each variant that outscores both its base hypothesis and any user BM with tip noise that it nests."""
        models = [self.fits[name].model for name in user_names]
        for name in names:
            if (model := bind_noisy_variant(self.fits[name].model, models, self.uses_ml)) is None:
                continue
            variant = self._fit_like(name, model, f"{name}+noise")
            nested = [other for other in user_names if is_nested_bm_with_noise(self.fits[other].model, model)]
            support = get_support(variant, self.criterion)
            if not support > get_support(self.fits[name], self.criterion):
                continue
            if better_nested := [other for other in nested if support < get_support(self.fits[other], self.criterion)]:
                self.collapsed[name] = better_nested[0]
            else:
                self.fits[variant.name], self.base_names[variant.name] = variant, name

    def _add_neutral_rivals(self, models: Sequence[Model], leader: str, user_names: Sequence[str]) -> list[str]:
        """Fit `models` with the settings of `leader`, add them to `fits` and return their names."""
        names = []
        for model in models:
            fit = self._fit_like(leader, model, model.label)
            self.fits[fit.name] = fit
            names.append(fit.name)
            if base_name := next((name for name in user_names if is_same_process(self.fits[name].model, model)), None):
                self.base_names[fit.name] = base_name
        return names

    def _fit_like(self, template: str, model: Model, label: str) -> Any:
        """Fit `model` with the method and settings of the fit named `template`, under a name that is not taken."""
        fit, name = self.fits[template], f"{label} (added)" if label in self.fits else label
        if self.uses_ml:
            return MLFit(model.maximize(), name)
        return fit.refit(model, progress=fit.settings.progress, name=name)
