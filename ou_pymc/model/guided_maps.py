"""Importance sampling of paintings, for the likelihood averaged over stochastic character maps.

Paintings from the prior rarely have a high likelihood, so a few among thousands would dominate the average. Sequential
Monte Carlo anneals a population from the Markov model's distribution to that distribution times a guide, which
approximates the trait's likelihood. The importance weight of a painting is the estimated normalizing constant divided
by its guide, so the weighted sum estimates the same average.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.histories import Histories, Stochastic, merge_regime_names
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.kernels.scalar.process import get_parameter_indices
from ou_pymc.kernels.scalar.recombine import ScoringData, Segments, recombine_paintings, score_painting
from ou_pymc.layout import collect_regimes, encode_regimes, get_species_columns
from ou_pymc.maximization.optimizer import Optimizer
from ou_pymc.parameters.slopes import PREDICTOR_PARAMETER_NAMES
from ou_pymc.phylo import Painting
from ou_pymc.summaries.design import list_mean_parameters
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

PILOT_SIZE = 40  # paintings in the pilot run, which selects the guide's parameters
POPULATION_COUNT = 4  # independent populations, whose variation gives the Monte Carlo error
MIN_ESS_FRACTION = 0.85  # of the population size, at each increase in inverse temperature
SWEEP_COUNT = 3  # at each inverse temperature
ALPHA_FACTORS = (0.15, 0.5, 1, 2.5)  # multiply the estimate of alpha, which varies among paintings


def _get_stochastic_spec(model: "Model") -> Stochastic:
    """Return the `Stochastic` from which the model's paintings were drawn."""
    hypothesis = model.hypothesis
    return (
        hypothesis.regimes
        if isinstance(hypothesis.regimes, Stochastic)
        else hypothesis.get_posterior_regimes(model.data)
    )


def remove_guidance(model: "Model") -> "Model":
    """`model` with paintings that are drawn without regard to the trait."""
    histories = Histories.from_regimes(model.data, _get_stochastic_spec(model), model.hypothesis.merge)
    return model.replace(histories=model.process.select_regimes(histories, model.data))


def _build_scalar_model(model: "Model") -> "Model":
    """The nearest model with a scalar state: its predictors are direct and exact, with common slopes."""
    if model.spec.likelihood_kind is not LikelihoodKind.REGRESSION:
        return model
    hypothesis = model.hypothesis
    priors = {
        name: prior for name, prior in hypothesis.priors.items() if name not in ("beta", *PREDICTOR_PARAMETER_NAMES)
    }
    changes: dict[str, Any] = {"tracks": ()} if hypothesis.tracks else {}
    changes |= {"vary": set(hypothesis.vary) - {"beta"}} if hypothesis.vary else {}
    hypothesis = replace(hypothesis, predictors=hypothesis.predictors + hypothesis.tracks, priors=priors, **changes)
    return model.replace(
        hypothesis=hypothesis, terms=model.terms.as_error_free(), likelihood_kind=LikelihoodKind.UNIVARIATE
    )


def build_guided_model(model: "Model") -> "Model":
    """Return `model` with the same number of paintings, importance-sampled given the trait."""
    scalar_model = _build_scalar_model(model)  # Any guide gives the same average.
    rng, free_slots = (
        np.random.default_rng([_get_stochastic_spec(scalar_model).seed, 1]),
        list_mean_parameters(scalar_model)[1],
    )
    painting_count = len(scalar_model.histories.paintings)

    def estimate_guide_parameters(paintings: Sequence[Painting]) -> np.ndarray:
        pilot = scalar_model.replace(histories=replace(scalar_model.histories, paintings=tuple(paintings)))
        p = np.tile(Optimizer(pilot, free_slots).local_maxima[0].p, (len(ALPHA_FACTORS), 1))
        p[:, get_parameter_indices("alpha", len(scalar_model.histories.regimes))] *= np.array(ALPHA_FACTORS)[:, None]
        return np.unique(p, axis=0)

    p = estimate_guide_parameters(scalar_model.histories.paintings[:: max(painting_count // PILOT_SIZE, 1)])
    p = estimate_guide_parameters(
        PaintingPopulation(scalar_model, p, free_slots, min(PILOT_SIZE, painting_count), rng).anneal()[0]
    )
    population_sizes = [
        len(part) for part in np.array_split(np.arange(painting_count), min(POPULATION_COUNT, painting_count))
    ]
    runs = [
        PaintingPopulation(scalar_model, p, free_slots, population_size, rng).anneal()
        for population_size in population_sizes
    ]
    paintings, scores, log_constants = zip(*runs, strict=True)
    relative_constants = np.exp(np.array(log_constants) - max(log_constants))
    histories = replace(
        scalar_model.histories,
        paintings=tuple(chain.from_iterable(paintings)),
        log_weights=max(log_constants) + np.log(relative_constants.mean()) - np.concatenate(scores),
        log_weight_error=float(relative_constants.std() / relative_constants.mean() / np.sqrt(max(len(runs) - 1, 1))),
    )
    return model.replace(histories=histories)


class PaintingPopulation:
    def __init__(
        self, model: "Model", p: np.ndarray, free_slots: np.ndarray, size: int, rng: np.random.Generator
    ) -> None:
        self.model, self.rng, data = model, rng, model.data
        self.trees = ((np.arange(size) + rng.random()) * len(data.trees) / size).astype(np.int64)
        paintings = self.draw()
        self.source = paintings[0].source
        self.states = collect_regimes([*paintings, *self.draw(), *self.draw()])
        codes = encode_regimes(merge_regime_names(model.hypothesis.merge, self.states), model.histories.regimes)
        self.guides = [
            ScoringData(
                model.likelihood.likelihood_data,
                p,
                free_slots,
                codes,
                tree.parent,
                tree.tip_nodes,
                tree.tip_rank,
                get_species_columns(tree, data.tree.tips, data.observed),
            )
            for tree in data.trees
        ]
        self.members = [self.encode_segments(painting) for painting in paintings]
        self.scores = np.array(
            [score_painting(self.guides[tree], member) for tree, member in zip(self.trees, self.members, strict=True)]
        )

    def draw(self) -> list[Painting]:
        """An unguided painting for each member, on its own tree."""
        return _get_stochastic_spec(self.model).draw(self.model.data, len(self.trees), self.rng, self.trees)

    def encode_segments(self, painting: Painting) -> Segments:
        codes = np.array([self.states.index(name) for name in painting.regimes])
        return Segments(painting.offsets, codes[painting.segment_regime], painting.segment_length)

    def run_sweep(self, inverse_temperature: float) -> None:
        def update_member(job: tuple[int, Painting, np.random.Generator]) -> tuple[Segments, float]:
            i, proposal, rng = job
            if not set(proposal.regimes) <= set(self.states):  # It has a state that the initial draws lacked.
                return self.members[i], self.scores[i]
            return recombine_paintings(
                self.guides[self.trees[i]],
                self.members[i],
                self.scores[i],
                self.encode_segments(proposal),
                inverse_temperature,
                rng,
            )

        results = map_in_threads(
            update_member, zip(range(len(self.trees)), self.draw(), self.rng.spawn(len(self.trees)), strict=True)
        )
        self.members, self.scores = [member for member, _ in results], np.array([score for _, score in results])

    def anneal(self) -> tuple[list[Painting], np.ndarray, float]:
        """The paintings, their scores, and the log of the mean of exp(score) over all histories."""
        inverse_temperature = log_constant = 0.0
        population_size = len(self.trees)
        while inverse_temperature < 1:
            step, max_score = 1 - inverse_temperature, self.scores.max()
            while (
                weights := np.exp(step * (self.scores - max_score))
            ).sum() ** 2 < MIN_ESS_FRACTION * population_size * (weights @ weights):
                step *= 0.8
            inverse_temperature = 1 if step == 1 - inverse_temperature else inverse_temperature + step
            log_constant += step * max_score + np.log(weights.mean())
            resampled_indices = np.searchsorted(
                weights.cumsum()[:-1], (np.arange(population_size) + self.rng.random()) * weights.mean()
            )
            self.trees = self.trees[resampled_indices]
            self.scores = self.scores[resampled_indices]
            self.members = [self.members[i] for i in resampled_indices]
            for _ in range(SWEEP_COUNT):
                self.run_sweep(inverse_temperature)

        names, paintings = np.array(merge_regime_names(self.model.hypothesis.merge, self.states), dtype=object), []
        for tree, (offsets, states, lengths) in zip(self.trees, self.members, strict=True):
            nodes = np.repeat(np.arange(offsets.size - 1), np.diff(offsets))
            source = f"{self.source}, importance-sampled"
            paintings.append(
                Painting.from_segments(self.model.data.trees[tree], nodes, names[states], lengths, source=source)
            )
        return paintings, self.scores, log_constant
