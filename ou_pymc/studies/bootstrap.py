"""The parametric bootstrap, and the phylogenetic Monte Carlo of Boettiger, Coop and Ralph (2012)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.intervals import get_interval_levels
from ou_pymc.display import Part, Result
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.rivals import match_predictor_models
from ou_pymc.inference.ml import MLFit
from ou_pymc.studies.runner import Runner, describe_failures, select_successful_rows


@dataclass(frozen=True, eq=False)
class Resampling:
    """A job that simulates `size` data sets from each of `fits` and refits every model to each data set."""

    fits: tuple[MLFit, ...]
    size: int

    def __post_init__(self) -> None:
        if not all(isinstance(fit, MLFit) for fit in self.fits):
            raise InputError("The bootstrap needs maximum-likelihood fits. Make them with ou.fit_ml.")

    def __len__(self) -> int:
        return self.size * len(self.fits)

    def key(self, task: int) -> dict[str, Any]:
        return {"source": task % len(self.fits)}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        source = self.fits[task % len(self.fits)]
        data = source.model.simulate_data(source.draws, rng)
        refits = [MLFit(fit.model.with_data(data).maximize()) for fit in self.fits]
        if len(refits) == 1:
            return [{row: values[0] for row, values in refits[0].rows.items()}]
        return [{"ratio": 2 * (refits[1].loglik - refits[0].loglik)}]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """`table` has percentile intervals, and `replicates` the estimates from each simulated data set."""

    fit: MLFit
    table: pd.DataFrame
    replicates: pd.DataFrame

    def parts(self) -> list[Part]:
        title = f"Parametric bootstrap of {self.fit.label}, {len(self.replicates):,} replicates"
        return [title, self.table, *describe_failures(self.replicates)]


def bootstrap(fit: MLFit, size: int = 1000, *, prob: float = 0.95, **runner: Any) -> Bootstrap:
    """Compute parametric bootstrap intervals by refitting data simulated at the maximum-likelihood estimate.

    Parameters
    ----------
    fit : from `fit_ml`.
    size : the number of data sets.
    prob : the coverage probability of the intervals.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A result whose `table` has percentile intervals, and whose `replicates` have each data set's estimates.
    """
    levels = get_interval_levels(prob)
    replicates = Runner(**runner).run(Resampling((fit,), size))
    table, estimates = fit.summary(), select_successful_rows(replicates)[list(fit.rows)]
    for column, level in (("median", 0.5), ("lower", levels[0]), ("upper", levels[1])):
        table.insert(table.columns.size - 1, column, estimates.quantile(level).where(table.estimate.notna()))
    return Bootstrap(fit, table, replicates)


@dataclass(frozen=True, eq=False, repr=False)
class MonteCarlo(Result):
    """The likelihood ratio, 2 (alternative - null), in the data and in data simulated from each fit."""

    null: MLFit
    alternative: MLFit
    replicates: pd.DataFrame

    @property
    def names(self) -> list[str]:
        """The labels of the null and the alternative, prefixed with their roles if they are equal."""
        fits = {"null": self.null, "alternative": self.alternative}
        labels_equal = self.null.label == self.alternative.label
        return [f"the {role} {fit.label}" if labels_equal else fit.label for role, fit in fits.items()]

    @property
    def observed(self) -> float:
        return 2 * (self.alternative.loglik - self.null.loglik)

    @property
    def under_null(self) -> np.ndarray:
        return select_successful_rows(self.replicates[self.replicates.source == 0]).ratio.to_numpy()

    @property
    def under_alternative(self) -> np.ndarray:
        return select_successful_rows(self.replicates[self.replicates.source == 1]).ratio.to_numpy()

    @property
    def p_value(self) -> float:
        return float((1 + np.sum(self.under_null >= self.observed - 1e-6)) / (1 + self.under_null.size))

    @property
    def power(self) -> float:
        """The probability that a test at the 5% level rejects the null when the alternative is true."""
        return float(np.mean(self.under_alternative > np.quantile(self.under_null, 0.95) + 1e-6))

    @property
    def overlap(self) -> float:
        """One minus the Kolmogorov-Smirnov distance between the two distributions of the likelihood ratio."""
        null, alternative = np.sort(self.under_null.round(6)), np.sort(self.under_alternative.round(6))
        ecdfs = [
            np.searchsorted(ratios, np.append(null, alternative), "right") / ratios.size
            for ratios in (null, alternative)
        ]
        return float(1 - np.abs(ecdfs[0] - ecdfs[1]).max())

    def parts(self) -> list[Part]:
        null, alternative = self.names
        if self.p_value <= 0.05:
            verdict = f"The test rejects {null} in favour of {alternative}."
        elif self.power < 0.8:
            verdict = (
                f"The test does not reject {null}, but this tree has too little power to tell it from {alternative}."
            )
        else:
            verdict = f"The test does not reject {null}, and would usually have detected {alternative}."
        statistics = f"Likelihood ratio {self.observed:.1f}, p = {self.p_value:.3g}, "
        statistics += f"power {self.power:.0%}, overlap {self.overlap:.0%}."
        return [
            f"Phylogenetic Monte Carlo: {alternative} against {null}",
            f"{verdict} {statistics}",
            *describe_failures(self.replicates),
        ]


def monte_carlo(null: MLFit, alternative: MLFit, size: int = 1000, **runner: Any) -> MonteCarlo:
    """Test `null` against `alternative`, using the likelihood ratios in data simulated from each.

    Parameters
    ----------
    null, alternative : from `fit_ml`, of the same data.
    size : the number of data sets simulated from each fit.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A result with the `p_value`, the test's `power`, and the `overlap` of the two distributions.
    """
    job = Resampling((null, alternative), size)
    if difference := null.data.difference(alternative.data):
        raise InputError(f"The two were fitted to different data ({difference}). Fit both to one data set.")
    if null.data.tree.tips != alternative.data.tree.tips:
        raise InputError("The two data sets list their species in different orders. Fit both to one data set.")
    if matched := match_predictor_models({"null": null.model, "alternative": alternative.model}, classical=True):
        fits = {"null": null, "alternative": alternative}
        fits |= {role: MLFit(model.maximize(), fits[role].name) for role, model in matched.items()}
        return monte_carlo(fits["null"], fits["alternative"], size, **runner)
    return MonteCarlo(null, alternative, Runner(**runner).run(job))
