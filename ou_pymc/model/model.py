"""A hypothesis on a data set, composed of a process, a parameter set, a likelihood and latent components."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast, final

import numpy as np
import pandas as pd

from ou_pymc.core.capabilities import Maximum
from ou_pymc.core.draws import MEMBER, Draws, Quantity, Sample, count_draws
from ou_pymc.core.findings import Finding
from ou_pymc.core.histories import Histories
from ou_pymc.core.outline import LOG_OTHERS
from ou_pymc.core.settings import Settings
from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.core.types import DrawThinner, Evidence, MarginalStatistics, StandardizedResiduals
from ou_pymc.latent.base import GibbsComponent, LatentComponent
from ou_pymc.latent.events import EventComponent
from ou_pymc.latent.history.component import RegimeHistory
from ou_pymc.likelihoods.base import Chains, Likelihood, get_members
from ou_pymc.likelihoods.transform import LogTransform
from ou_pymc.model import assembly, guided_maps, posterior, predictor_model, validation
from ou_pymc.model.support import Operation, check_support, is_supported
from ou_pymc.parameters.base import ParameterSet
from ou_pymc.parameters.declared import DeclaredParameters
from ou_pymc.parameters.univariate import UnivariateParameters
from ou_pymc.phylo import Dataset, Painting
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.processes.base import Process
from ou_pymc.summaries.base import Summary

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

    from ou_pymc.latent.optima.sharing import SharedOptimaResult
    from ou_pymc.latent.shift_map import ShiftMap
    from ou_pymc.likelihoods.multivariate import MultivariateLikelihood
    from ou_pymc.parameters.multivariate import MultivariateParameters


@final
@dataclass(frozen=True, eq=False)
class Model:
    """All that inference, checks, plots and reports know of a model. Arrays by species follow `data.species`.

    Components are built on first use, since a maximum-likelihood fit needs few of them.
    """

    spec: ModelSpec

    def __getstate__(self) -> dict[str, Any]:
        """Without the components, which may hold addresses that are valid in this process only."""
        return {"spec": self.spec}

    # Components

    @property
    def process(self) -> Process:
        return self.spec.process

    @cached_property
    def parameters(self) -> ParameterSet:
        return assembly.build_parameters(self)

    @cached_property
    def likelihood(self) -> Likelihood:
        return assembly.build_likelihood(self)

    @cached_property
    def latent(self) -> tuple[LatentComponent, ...]:
        return assembly.build_latent_components(self)

    @cached_property
    def summary(self) -> Summary:
        return assembly.build_summary(self)

    @cached_property
    def transform(self) -> LogTransform | None:
        return LogTransform.from_spec(self.spec)

    def find_component[T](self, component_type: type[T]) -> T | None:
        """The first latent component of this type."""
        return next((each for each in self.latent if isinstance(each, component_type)), None)

    @property
    def gibbs_component(self) -> GibbsComponent | None:
        """The component whose Gibbs update samples the latent variables."""
        return self.find_component(GibbsComponent)  # type: ignore[type-abstract]

    @property
    def event_component(self) -> EventComponent | None:
        return self.find_component(EventComponent)  # type: ignore[type-abstract]

    # The same components, for callers that know their kind

    @property
    def declared_parameters(self) -> DeclaredParameters:
        return cast(DeclaredParameters, self.parameters)

    @property
    def univariate_parameters(self) -> UnivariateParameters:
        return cast(UnivariateParameters, self.parameters)

    @property
    def multivariate_parameters(self) -> "MultivariateParameters":
        return cast("MultivariateParameters", self.parameters)

    @property
    def multivariate_likelihood(self) -> "MultivariateLikelihood":
        return cast("MultivariateLikelihood", self.likelihood)

    # Definition

    @property
    def hypothesis(self) -> Any:
        return self.spec.hypothesis

    @property
    def data(self) -> Dataset:
        return self.spec.data

    @property
    def histories(self) -> Histories:
        return self.spec.histories

    @property
    def terms(self) -> Predictors:
        return self.spec.terms

    @property
    def label(self) -> str:
        return self.spec.hypothesis.label

    @property
    def root(self) -> str:
        """The root convention, or "none" if the process has no ancestors."""
        return self.spec.root if self.process.has_ancestors else "none"

    @property
    def is_multivariate(self) -> bool:
        return self.spec.likelihood_kind is LikelihoodKind.MULTIVARIATE

    def describe_priors(self) -> pd.DataFrame:
        """A row for each quantity that has a prior, with its description in the column `prior`."""
        table = self.parameters.describe_priors()
        for component in reversed(self.latent):
            table = component.extend_priors(table)
        return table

    def list_citations(self) -> list[str]:
        """Sentences for a paper that credit the model's authors."""
        return [*self.summary.citations, *(sentence for component in self.latent for sentence in component.citations)]

    def build_pymc_model(self) -> "pm.Model":
        check_support(self.spec, Operation.PYMC_MODEL)
        if self.spec.outline:
            return self.hypothesis.build_pymc_model(self.data)
        from ou_pymc.model.pymc_model import define_model

        return define_model(self)

    def validate(self, prior_only: bool = False) -> None:
        """Raise `InputError` if it cannot be fitted, before anything is compiled or sampled."""
        validation.validate_model(self, prior_only)

    # Variants

    def replace(self, **changes: Any) -> Model:
        """Return a copy with `changes` to the fields of `ModelSpec`."""
        return Model(replace(self.spec, **changes))

    @cached_property
    def marginals(self) -> tuple[Model, ...]:
        """For declared parameters, the same hypothesis on each trait alone."""
        return tuple(map(Model, assembly.iterate_marginal_specs(self.spec))) if self.is_multivariate else (self,)

    @cached_property
    def reconstructed(self) -> Model:
        """With a sampled history fixed at its most probable reconstruction."""
        return self.replace(histories=replace(self.histories, sampled=None)) if self.histories.sampled else self

    @cached_property
    def predictors_alone(self) -> Model:
        """The model of the latent predictors, without the trait."""
        return Model(predictor_model.build_predictor_spec(self.spec))

    @cached_property
    def unguided(self) -> Model:
        """With paintings from their prior, if they were importance-sampled given the trait."""
        return self if self.histories.log_weights is None else guided_maps.remove_guidance(self)

    def without(self, species_indices: np.ndarray) -> Model:
        """With the same priors, and the values at these indices of `data.species` held out."""
        return self.replace(held_out=(*self.spec.held_out, *map(int, species_indices)))

    def with_data(self, data: Dataset) -> Model:
        """The same hypothesis on other values of the traits. Importance-sampled paintings are drawn again."""
        if self.spec.outline:
            return self.hypothesis.bind(data)
        model = self.unguided.replace(data=data)
        return model if self.histories.log_weights is None else guided_maps.build_guided_model(model)

    def with_hypothesis(self, hypothesis: Any) -> Model:
        """Another hypothesis on the same data. If only its priors differ, the paintings and tip options are kept."""
        current = self.hypothesis
        is_comparable = type(hypothesis) is type(current) and not self.spec.outline
        if is_comparable and replace(hypothesis, priors=current.priors, defaults=current.defaults) == current:
            return self.replace(hypothesis=hypothesis)
        return hypothesis.bind(self.data)

    def with_noise(self) -> Model | None:
        """With an extra tip variance, if it has none, one is identifiable, and the user did not rule it out."""
        if self.spec.outline or self.spec.noisy or self.hypothesis.noise is not None:
            return None
        is_identifiable = self.process.is_noise_identifiable(self.data)
        return replace(self.hypothesis, noise=True).classical(self.data) if is_identifiable else None

    # Densities

    @property
    def log_constant(self) -> float:
        """The term to add to the kernels' log-likelihood, with the Jacobian of any transformation."""
        jacobians = np.delete(self.transform.log_jacobians, self.spec.held_out) if self.transform else ()
        return self.likelihood.log_constant + float(np.sum(jacobians))

    def compute_log_density(self, draws: Draws) -> np.ndarray:
        """The joint log-density of the traits and of any latent predictors' measurements, at each draw."""
        source = self.gibbs_component or self.likelihood
        blocks = self.likelihood.map_blocks(lambda block, _: source.compute_log_likelihoods(block), draws)
        return np.concatenate(blocks) + self.log_constant

    def compute_predictor_density(self, draws: Draws) -> Any:
        """The log-density of the latent predictors' measurements alone; 0 without any."""
        return predictor_model.compute_log_density(self, draws) if self.terms.latent else 0.0

    def log_joint(self, draws: Draws) -> np.ndarray:
        """The log-likelihood given the predictors at each draw, with any other data of a `Custom` model."""
        return self.compute_log_density(draws) - self.compute_predictor_density(draws) + draws.get(LOG_OTHERS, 0.0)

    def leave_out(self, draws: Draws, rng: np.random.Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
        """log p(y_i | y_-i), (draws, species) and, given `rng`, a draw from each of those distributions."""
        likelihood, source = self.likelihood, self.gibbs_component or self.likelihood
        log_densities, seed = np.empty((count_draws(draws), self.data.n)), int(rng.integers(2**63)) if rng else 0
        replicas = np.empty((len(log_densities), self.data.n if rng else 0, *likelihood.cell_shape), np.float32)

        def fill_block(block: Draws, rows: slice) -> None:
            source.fill_pointwise(block, log_densities[rows], replicas[rows], np.random.default_rng([seed, rows.start]))

        likelihood.map_blocks(fill_block, draws)
        if rng:
            replicas = self._invert_transform(likelihood.match_data_layout(replicas))
        return log_densities + self.transform.log_jacobians if self.transform else log_densities, replicas

    # Inference

    def sample(self, settings: Settings, initial_sample: Sample | None = None) -> Sample:
        """Sample the posterior. Gibbs chains start from any `initial_sample`, which is from a similar model."""
        return posterior.sample_posterior(self, settings, initial_sample)

    def read_posterior(self, draws: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        """From the `draws` that `pm.sample` returned for the PyMC model."""
        return posterior.read_posterior(self, draws, stats, settings)

    def estimate_evidence(self, sample: Sample, settings: Settings) -> Evidence:
        """The log marginal likelihood of the traits, given the predictors and any other data."""
        return posterior.estimate_evidence(self, sample, settings)

    def compute_prior_reweighting(self, draws: Draws, factors: Mapping[str, float]) -> float:
        """The change in the log evidence if the numbers in the default priors were multiplied by `factors`."""
        return self.parameters.compute_prior_reweighting(self, draws, factors)

    @property
    def has_maximum(self) -> bool:
        return is_supported(self.spec, Operation.MAXIMUM_LIKELIHOOD)

    def maximize(self) -> Maximum:
        check_support(self.spec, Operation.MAXIMUM_LIKELIHOOD)
        return assembly.get_maximum_type(self.spec).from_model(self.reconstructed)

    # Predictions

    def build_chains(self, draws: Draws) -> Chains:
        """`draws` in the kernels' format, with their latent variables."""
        likelihood = self.likelihood
        chain_draws = likelihood.build_chain_draws(draws)
        for component in self.latent:
            chain_draws = component.add_to_chain(chain_draws, draws)
        return Chains(likelihood.likelihood_data, chain_draws, self.parameters.layout_histories[0], likelihood.sources)

    def _invert_transform(self, values: np.ndarray) -> np.ndarray:
        return self.transform.invert(values) if self.transform else values

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """One data set for each draw, (draws, species, ...)."""
        return self._invert_transform(self.likelihood.simulate(self.build_chains(draws), rng))

    def simulate_data(self, draw: Draws, rng: np.random.Generator) -> Dataset:
        """A data set from one draw, with the missing values, errors and replicate counts of the real one."""
        values, member = self.data.values.copy(), rng.integers(len(self.histories.members), size=1)
        values[self.data.observed] = self.unguided.simulate({**draw, MEMBER: member}, rng)[0]
        data = self.data.with_values(values)
        if data.counts is None or self.spec.outline:
            return data
        return replace(data, within_ss=2 * draw["within"][0] * rng.gamma(np.maximum(data.counts - 1, 0) / 2))

    def reconstruct_ancestors(self, thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        check_support(self.spec, Operation.ANCESTORS)
        return self.likelihood.reconstruct_ancestors(self, thin_draws, prob)

    def predict_missing(self, thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        """NaN for a species whose regime has no parameters."""
        check_support(self.spec, Operation.PREDICTION)
        table = self.likelihood.predict_missing(self, thin_draws, prob)
        if not self.process.has_ancestors:
            regimes = self.histories.first.tip_regimes[table.index.get_level_values("species")]
            table[~regimes.isin(self.histories.regimes).to_numpy()] = np.nan
        return table

    # Adequacy

    def compute_statistics(self, draws: Draws, traits: np.ndarray | None = None) -> tuple[pd.DataFrame, np.ndarray]:
        """The adequacy statistics of the data, or of a row of `traits`, under each draw.

        For the data, also each species' sum of leave-out weights, and of its distribution function times those.
        """
        if traits is not None and self.transform:
            traits = self.transform.apply(traits)
        return self.likelihood.compute_statistics(self, draws, traits)

    def compute_residuals(self, draws: Draws) -> StandardizedResiduals:
        return self.likelihood.compute_residuals(self, draws)

    def redraw_events(self, draws: Draws, rng: np.random.Generator) -> Draws | None:
        """`draws` with new shifts, jumps and rates from their fitted prior; None if the model has none."""
        component = self.event_component
        return component.redraw_events(draws, rng) if component else None

    def compute_marginal_statistics(self, draws: Draws, traits: np.ndarray | None = None) -> MarginalStatistics:
        """As `compute_statistics`, without conditioning on the shifts, jumps and rates that the model must have."""
        assert self.event_component
        return self.event_component.compute_marginal_statistics(self, draws, traits)

    # Results

    def derive_quantities(self, draws: Draws) -> dict[str, Quantity]:
        """The parameters and their derived quantities, in the user's units and in the order of a summary."""
        quantities = self.summary.derive_quantities(draws)
        for component in self.latent:
            quantities = component.extend_quantities(quantities, draws)
        return quantities

    def list_findings(self, quantities: Mapping[str, Quantity], sample: Sample | None = None) -> list[Finding]:
        """The limits of inference that follow from the design, from any estimates, and from a posterior `sample`."""
        shifts = sample and self.build_shift_map(sample)
        return self.summary.list_findings(quantities, sample) + (shifts.findings if shifts else [])

    def build_shift_map(self, sample: Sample) -> "ShiftMap | None":
        component = self.event_component
        return component.build_map(sample) if component and not component.events.is_jump else None

    def build_jump_map(self, sample: Sample) -> "ShiftMap | None":
        component = self.event_component
        return component.build_map(sample) if component and component.events.is_jump else None

    def build_rate_map(self, sample: Sample) -> "ShiftMap | None":
        component = self.event_component
        return component.rates.build_map(sample) if component and component.rates.probability else None

    def summarize_sharing(self, sample: Sample, settings: Settings) -> "SharedOptimaResult | None":
        """Which lineages reach the same optimum, if any can."""
        component = self.event_component
        return component.summarize_sharing(sample, settings) if component else None

    def compute_node_regimes(self, sample: Sample) -> np.ndarray:
        """The probability of each regime at each node of the first tree."""
        history = self.find_component(RegimeHistory)
        return (
            history.compute_node_regimes(sample.draws)
            if history
            else self.histories.compute_node_regime_weights(sample.member_weights)
        )

    def build_paintings(self, draws: Draws) -> list[Painting]:
        """The history of the regimes under each draw."""
        history = self.find_component(RegimeHistory)
        return history.build_paintings(draws) if history else [self.histories.paintings[i] for i in get_members(draws)]
