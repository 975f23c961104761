"""The values that a model passes to inference, checks, plots and reports."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws
from ou_pymc.phylo import Dataset, Tree

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

STRONG_EVIDENCE = 3.0  # a difference in log evidence, or half of one in an information criterion: odds of 20

type DrawThinner = Callable[[int], Draws]  # maps a draw count to that many thinned draws


class Evidence(NamedTuple):
    """The log marginal likelihood and its Monte Carlo standard error."""

    log: float
    error: float


class ModelProperties(NamedTuple):
    """The properties of a model that determine how a comparison interprets support for it."""

    has_mean_reversion: bool = False  # The trait reverts towards an optimum.
    is_neutral: bool = True  # The model has no optimum, and cannot be mistaken for one that has.
    has_regime_effects: bool = False  # The trait may differ among regimes.
    has_varying_slopes: bool = False  # Slopes on predictors may differ, among regimes or on any branch.
    is_surrogate: bool = False  # It copies another model's regimes, to test only that model's mean reversion.
    can_mimic_reversion: bool = False  # It can reproduce the means of an OU model, so a smaller lead over it counts.
    neutral_explanations: tuple[str, ...] = ()  # the neutral explanations that it covers
    advice: str = ""  # the recommendation if it is the best neutral model and no OU model beats it
    caveat_if_best: str = ""  # reported whenever it ranks first, with {name} for its name
    caveat_if_selected: str = ""  # reported with evidence of selection
    unmatched_reason: str = ""  # why the available neutral models are no fair test of its mean reversion
    has_independent_traits: bool = False  # It has multiple traits, which evolve independently.
    is_transformed: bool = False  # Its parameters are of a transformation of the trait.
    base_hypothesis: Any = None  # Equal for multivariate models that differ only in `independent` and `pull`.
    is_custom: bool = False  # It is a `Custom` model; if neutral, it counts as a fair test of the user's other models.


class StandardizedResiduals(NamedTuple):
    """Standardised residuals, averaged over draws: of each species, and of each node's clade on a `tree`."""

    species: np.ndarray
    tree: Tree
    clade_mean: np.ndarray
    clade_rate: np.ndarray


class MarginalStatistics(NamedTuple):
    """Adequacy statistics that do not condition on latent events."""

    table: pd.DataFrame  # one row per draw, with the columns of `Model.statistics`
    z_scores: Mapping[str, np.ndarray]  # by direction ("" for one trait): (draws, species), 0 except at the outliers


class ModelWithoutPrior(NamedTuple):
    """A model with one user prior removed, the summary rows of that prior, and a description of where it applied."""

    model: "Model"
    rows: list[str]
    remark: str


class Bindable(Protocol):
    """The part of a hypothesis's interface that fitting needs."""

    def bind(self, data: Dataset, guided: bool = True) -> "Model": ...
