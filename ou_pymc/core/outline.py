"""The structure of a custom model, independent of its code."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ou_pymc.core.findings import Finding
from ou_pymc.display import format_list
from ou_pymc.phylo import Painting

# Keys of the draws besides the user's variables: the samplers' coordinates, the kernels' parameters, each tip's
# offset and error variance unless they are constant, and the log-densities of the priors and of any other data.
COORDINATES, PROCESS, OFFSET, ERROR, LOG_PRIOR, LOG_OTHERS = (
    f"_{name}" for name in ("coordinates", "process", "offset", "error", "log_prior", "log_others")
)
NORMALIZER = True, False  # The `Terms` of the model without the trait, whose integral divides the evidence.


class Outline(NamedTuple):
    root: str
    painting: Painting  # the user's painting, or a single regime
    by_branch: bool
    forms: dict[str, str]  # whether alpha, sigma2 and theta are "single", by "regime" or by "branch"
    theta_is_optimum: bool  # whether the name theta is unused, or holds each regime's optimum
    has_shifts: bool
    has_mean_reversion: bool  # whether alpha can be above zero
    is_plain: bool  # whether a built-in BM with noise has all its terms except mean reversion
    error: np.ndarray | None  # each tip's error variance, if that is constant and there is no offset
    axes: dict[str, list[tuple[str, list[str]]]]  # for each variable, the name and labels of each axis
    priors: dict[str, str]  # a description of each free variable's prior
    positive: tuple[str, ...]  # the variables that are compared and plotted on a log scale
    prior_counts: np.ndarray  # draws of the expected number of shifts
    others: tuple[str, ...]  # the further observed variables and potentials
    improper: tuple[str, ...]
    nuts_obstacle: str  # why NUTS cannot sample it, if it cannot
    offsets: np.ndarray | None = None  # for multiple traits, the offsets of the blocks of the kernels' vector
    ignored_se: tuple[str, ...] = ()  # the traits whose standard errors were loaded and are not in the model


@dataclass(frozen=True)
class IgnoredStandardErrors(Finding):
    model: str
    trait_labels: tuple[str, ...]

    @property
    def message(self) -> str:
        return (
            f"Standard errors were loaded for {format_list(self.trait_labels)}, but {self.model} ignores them, while "
            "built-in hypotheses use them. Pass se=data.se to the trait's distribution in build."
        )
