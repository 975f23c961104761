"""Bayesian fits."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ou_pymc.core.capabilities import Sharing, ShiftMap
from ou_pymc.core.convergence import Convergence, compute_r_hat_and_ess
from ou_pymc.core.draws import Draws, Sample, get_quantity_name
from ou_pymc.core.findings import Finding, Note
from ou_pymc.core.intervals import summarize_draws
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import Bindable, Evidence
from ou_pymc.display import Part
from ou_pymc.errors import Unsupported, prefix_errors
from ou_pymc.files import PathLike
from ou_pymc.inference.estimate import Estimate, bind_hypotheses, join_notes
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset, Painting

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimate):
    """The posterior of one hypothesis on one data set. Expensive attributes are computed lazily.

    Attributes
    ----------
    converged, convergence : whether the chains converged, and the worst diagnostics.
    evidence : the log marginal likelihood, with its Monte Carlo error.
    idata : the draws for ArviZ.
    prior : the same model sampled without the data.
    """

    model: Model
    settings: Settings
    sample: Sample
    saved_evidence: Evidence | None = field(default=None, compare=False)

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Fit:
        model = model.unguided if settings.prior_only else model
        return cls(model, settings, model.sample(settings))

    def refit(self, model: Model, near: bool = False, **changes: Any) -> Fit:
        """Fit `model`, a variant of this one, with the same seed and no progress bar, by default until it converges.

        If `near`, its posterior is close to this one, and its chains may be initialized from these draws.
        """
        settings = replace(self.settings.with_automatic_length(), **{"progress": False, "name": "", **changes})
        return Fit(model, settings, model.sample(settings, self.sample)) if near else Fit.of(model, settings)

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return self.settings.name

    @property
    def draws(self) -> Draws:
        return self.sample.draws

    @property
    def convergence(self) -> Convergence:
        """The maximum R-hat, the minimum effective sample size and the divergence count."""
        return self.sample.convergence

    @property
    def prior_only(self) -> bool:  # type: ignore[override]
        """Whether it was sampled without the data."""
        return self.settings.prior_only

    @property
    def warnings(self) -> list[str]:
        return [self.diagnosis] if self.convergence.faults else []

    @property
    def diagnosis(self) -> str:
        """Whether the chains converged and, if they did not, the suggested remedy."""
        data = min(self.data.each, key=lambda trait: np.unique(trait.values[trait.observed]).size / trait.n)
        distinct_count = np.unique(values := data.values[data.observed]).size
        if self.prior_only or data.se.any() or distinct_count > values.size / 3 or self.settings.draws:
            return self.convergence.describe()
        return self.convergence.describe(
            f"{data.label} takes only {distinct_count} distinct values in {values.size:,} species. Ties draw the rate "
            "towards zero, and more draws will not help. Leave noise at its default for a rounded trait, or give its "
            "standard errors; a discrete one is not for these models."
        )

    @property
    def member_weights(self) -> np.ndarray:
        return self.sample.member_weights

    @cached_property
    def log_prior(self) -> np.ndarray:
        """The log prior density at each draw, (chains, draws)."""
        return self.sample.by_chain(self.model.parameters.log_prior(self.draws))

    @cached_property
    def log_joint(self) -> np.ndarray:
        """The log-likelihood of all species at each draw, (chains, draws)."""
        return self.sample.by_chain(self.model.log_joint(self.draws))

    @cached_property
    def log_pointwise(self) -> np.ndarray:
        """log p(y_i | the other species), (chains, draws, species)."""
        return self.sample.by_chain(self.model.leave_out(self.draws)[0])

    @property
    def evidence(self) -> Evidence:
        """The log marginal likelihood and its Monte Carlo error."""
        self.require_posterior("a marginal likelihood")
        if isinstance(self._evidence, Unsupported):
            raise Unsupported(*self._evidence.args)
        return self._evidence

    @cached_property
    def _evidence(self) -> Evidence | Unsupported:
        """Caches `Unsupported` too, since a failed estimate can take as long as a successful one."""
        try:
            return self.saved_evidence or self.model.estimate_evidence(self.sample, self.settings)
        except Unsupported as error:
            return error

    @cached_property
    def prior(self) -> Fit:
        """The same model sampled without its likelihood."""
        return (
            self
            if self.prior_only
            else self.refit(self.model, prior_only=True, chains=2, draws=1000, tune=200, name=self.name)
        )

    @cached_property
    def idata(self) -> "xr.DataTree":
        """The draws for ArviZ. `log_likelihood` and `posterior_predictive` are of each species given all the others."""
        from ou_pymc.inference.groups import build_datatree

        return build_datatree(self)

    def predictive(self, size: int = 1000) -> pd.DataFrame:
        """`size` data sets, one per row, from the posterior predictive (prior predictive if `prior_only`)."""
        traits = self.model.simulate(self.thinned(size), self.settings.rng(Stream.PREDICTIVE))
        return pd.DataFrame(traits.reshape(size, -1), columns=self.data.index, copy=False)

    @cached_property
    def findings(self) -> list[Finding]:
        return (
            []
            if self.prior_only
            else [*self.model.list_findings(self.quantities, self.sample), *self._list_member_findings()]
        )

    def all_notes(self, *rows: str) -> list[Note]:
        conditions = {Note.UNCONVERGED: not self.converged, Note.PRIOR_ONLY: self.prior_only}
        return [*(note for note, applies in conditions.items() if applies), *self.notes(*rows)]

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Every quantity in the user's units, with an equal-tailed interval from `lower` to `upper`.

        `note` flags quantities that the data do not determine; printing the fit explains it.
        """
        table, shifts = summarize_draws(self.rows, prob), self.shift_search
        table["r_hat"], table["ess_bulk"] = self._row_diagnostics.T
        prior_notes = {"n_shifts": f"prior mean {shifts.prior_count:.3g}"} if shifts else {}
        if self.sharing:
            prior_notes["n_optima"] = f"prior mean {self.sharing.counts.index @ self.sharing.counts.prior:.3g}"
        table["note"] = [join_notes([prior_notes.get(row, ""), *self.all_notes(row)]) for row in self.rows]
        return table

    def ranges(self) -> pd.DataFrame:
        return summarize_draws(self.rows, 0.95).rename(columns={"median": "estimate"})[["estimate", "lower", "upper"]]

    @cached_property
    def _row_diagnostics(self) -> np.ndarray:
        return np.array([compute_r_hat_and_ess(self.sample.by_chain(values)) for values in self.rows.values()])

    def contrast(self, a: Any, b: Any, prob: float = 0.95, *, at: Mapping[str, float] | None = None) -> pd.DataFrame:
        """Regime `a` minus regime `b`, for each quantity that differs among regimes.

        Parameters
        ----------
        a, b : the regimes.
        prob : the probability of the credible interval from `lower` to `upper`.
        at : where slopes differ, the values at which to compare the optima and expected tips: by predictor, such as
            `{"log(mass)": 2.3}`, or by the column behind it, such as `{"mass": 10}`. The default is their means.

        Returns
        -------
        One row per quantity. `probability` is the posterior probability that the difference is positive. With multiple
        traits, a row `[jointly]` has the Mahalanobis distance between the regimes under the covariance of the species
        about them, and the probability of the largest credible region that excludes zero.
        """
        from ou_pymc.inference.contrast import compute_contrast

        return compute_contrast(self, a, b, prob, at)

    @cached_property
    def shift_search(self) -> ShiftMap | None:
        return self.model.build_shift_map(self.sample)

    @property
    def shift_map(self) -> ShiftMap:
        """The posterior of the shift locations. `shifts`, `placements`, `painting` and `write_tree` delegate to it."""
        if self.shift_search is None:
            raise Unsupported(f"{self.label} does not look for shifts. Fit ou.Shifts().")
        return self.shift_search

    def shifts(self, min_probability: float = 0.0, prob: float = 0.95) -> pd.DataFrame:
        """One row per branch, most probable first: its `tips`, shift `probability`, size and optimum."""
        return self.shift_map.table(min_probability, prob).assign(note=self._format_shift_note())

    def placements(self) -> pd.DataFrame:
        """Probable shifts, with mutually exclusive neighbouring branches merged into one row."""
        return self.shift_map.placements.assign(note=self._format_shift_note())

    @cached_property
    def sharing(self) -> Sharing | None:
        return self.model.summarize_sharing(self.sample, self.settings)

    @property
    def convergent(self) -> Sharing:
        """Convergence: its `verdict` and `evidence`, the `groups()` with their origins, and the `counts` of optima."""
        if self.sharing is None:
            raise Unsupported(f"Under {self.label} no optimum is reached twice. Fit ou.Shifts(convergent=True).")
        return self.sharing

    def shared_optima(self) -> pd.DataFrame:
        """The probability that two species have the same optimum, (species, species)."""
        return self.convergent.probability.copy()

    @cached_property
    def rate_map(self) -> ShiftMap | None:
        """The posterior of the rate shift locations, or None if the model has no rate shifts."""
        return self.model.build_rate_map(self.sample)

    @cached_property
    def jump_map(self) -> ShiftMap | None:
        """The posterior of the jump locations, or None if the model has no jumps."""
        return self.model.build_jump_map(self.sample)

    def rate_shifts(self, min_probability: float = 0.0, prob: float = 0.95) -> pd.DataFrame:
        """One row per branch, most probable first: its `tips`, `probability`, `factor` on the parent rate, and rate."""
        if self.rate_map is None:
            raise Unsupported(f"{self.label} has no shifts in the rate. Fit ou.Shifts() or ou.VariableRates().")
        return self.rate_map.table(min_probability, prob).assign(note=join_notes(self.all_notes()))

    def jumps(self, min_probability: float = 0.0, prob: float = 0.95) -> pd.DataFrame:
        """One row per branch, most probable first: its `tips`, and the `probability` and `size` of a jump."""
        if self.jump_map is None:
            raise Unsupported(f"{self.label} has no jumps. Fit ou.VariableRates().")
        return self.jump_map.table(min_probability, prob).assign(note=join_notes(self.all_notes()))

    def history(self) -> pd.DataFrame:
        """Posterior regime probabilities, with a row per node index and a column per regime."""
        probabilities = self._require_regimes().compute_node_regimes(self.sample)
        return pd.DataFrame(probabilities, columns=pd.Index(self.model.histories.regimes, name="regime")).rename_axis(
            "node"
        )

    def paintings(self, size: int = 100) -> list[Painting]:
        """Histories of the regimes, drawn from the posterior."""
        return self._require_regimes().build_paintings(self.thinned(size))

    def _require_regimes(self) -> Model:
        if not self.model.histories.paintings:
            raise Unsupported(f"{self.label} has no regimes, and so no history. Fit a hypothesis with regimes.")
        return self.model

    def _format_shift_note(self) -> str:
        optimum_notes = (
            join_notes(self.notes(*self.quantities[self.model.summary.optimum_name].rows))
            if self.model.summary.optimum_name
            else ""
        )
        return join_notes([*self.all_notes("n_shifts"), optimum_notes and f"sizes and optima {optimum_notes}"])

    def painting(self, threshold: float = 0.5) -> Painting:
        """The supported shifts, or the groups that share an optimum, as regimes. It is marked as chosen from data."""
        return (self.sharing or self.shift_map).painting(threshold)

    def write_tree(self, path: PathLike) -> None:
        """The tree with each branch's optimum and shift probability, as NEXUS for FigTree."""
        self.shift_map.write(path)

    def ancestors(self, prob: float = 0.95) -> pd.DataFrame:
        """Ancestral states at the internal nodes, with credible intervals that include parameter uncertainty."""
        self.require_posterior("reconstructing ancestors")
        root_note = (
            "the root is not identifiable" if any(get_quantity_name(row) == "x0" for row in self.undetermined) else ""
        )
        return self.model.reconstruct_ancestors(self.thinned, prob).assign(
            note=join_notes([*self.all_notes(), root_note])
        )

    def predict(self, prob: float = 0.95) -> pd.DataFrame:
        """Predict a measurement of each missing value of a species in the tree. `note` says why a row is empty."""
        self.require_posterior("predicting")
        table = self.model.predict_missing(self.thinned, prob)
        species = table.index.get_level_values("species")
        return table.assign(
            note=[
                join_notes(
                    [self.model.summary.explain_missing_prediction(name) if is_missing else "", *self.all_notes()]
                )
                for name, is_missing in zip(species, table["mean"].isna(), strict=True)
            ]
        )

    def save(self, path: PathLike) -> None:
        """Write one NetCDF file for `open_fit` and ArviZ. An interrupted save leaves an existing file intact."""
        from ou_pymc.inference.groups import build_datatree
        from ou_pymc.storage.netcdf import SavedFit, write_saved_fit
        from ou_pymc.storage.records import encode_hypothesis, encode_spec

        evidence = self.saved_evidence
        if (
            self.model.summary.properties.is_custom and not self.prior_only
        ):  # The evidence cannot be recomputed without the user's code.
            with suppress(Unsupported):
                evidence = self.evidence
        priors = self.model.describe_priors().prior.to_dict()
        saved = SavedFit(
            self.data,
            encode_hypothesis(self.hypothesis),
            encode_spec(self.model.spec),
            priors,
            self.settings,
            self.sample,
            evidence,
        )
        write_saved_fit(path, saved, build_datatree(self, whole=False))

    def parts(self, history: bool = True) -> list[Part]:
        title = f"{self.label} for {self.data.label} in {self.data.n:,} species"
        parts: list[Part] = [
            f"Prior only: {title}" if self.prior_only else title,
            self.diagnosis,
            *self._describe_model(history),
        ]
        parts += [*self._abridge_summary(self.summary()), "Intervals are 95%, equal-tailed."]
        if self.sharing:
            parts += self.sharing.parts()[1:]
        elif self.shift_search and not self.shift_search.from_prior:
            parts += self.shift_search.parts()[1:]
        for event_map in filter(None, (self.rate_map, self.jump_map)):
            parts += event_map.parts()
        return [*parts, *(finding.message for finding in self.findings), self.model.describe_priors()]


def fit(
    data: Dataset,
    hypothesis: Bindable | Mapping[str, Bindable],
    *,
    seed: int | None = None,
    prior_only: bool = False,
    chains: int = 4,
    draws: int | None = None,
    tune: int | None = None,
    target_accept: float = 0.9,
    progress: bool = True,
) -> Any:
    """Sample the posterior of a hypothesis, or of each in a dict.

    Parameters
    ----------
    data : the trait and its tree, from `load`.
    hypothesis : one, such as `OU("diet")` or `Custom(build)`, or a dict of them by name.
    seed : the same seed gives the same draws. Without one, a seed is drawn and kept in `fit.settings`.
    prior_only : run the same sampler without the likelihood, to see what the priors imply.
    chains, draws, tune : by default each chain keeps 1,000 draws, and sampling is repeated with stricter settings until
        the chains converge. If `draws` is given, the sampler runs once.
    target_accept : the target acceptance rate of NUTS; a higher value gives a smaller step size.
    progress : whether to show a progress bar.

    Returns
    -------
    A `Fit`, or a dict of them for a dict.
    """
    seed = secrets.randbits(31) if seed is None else seed
    settings = Settings(seed, chains, draws, tune, target_accept, prior_only, progress)
    models = bind_hypotheses(data, hypothesis, guided=not prior_only)
    for name, model in models.items():  # Validate every model before sampling any.
        with prefix_errors(name):
            model.validate(prior_only)
    fits = {name: Fit.of(model, replace(settings, name=str(name))) for name, model in models.items()}
    return fits if isinstance(hypothesis, Mapping) else fits[""]
