"""Generic functions of the shift sampler, which dispatch on the likelihood data or on its message state.

`indicators` is two arrays indexed by node: the kind of optimum shift, and the rate class. In both, 0 means no shift.
"""

from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import method
from ou_pymc.kernels.relaxed.branches import Branches, RatePrior, ReferenceDistribution

type ShiftIndicatorArrays = tuple[np.ndarray, np.ndarray]


@method
def allocate_state(data: Any, with_rates: bool) -> Any:
    """Allocate the messages of one likelihood evaluation, so that changing a branch updates only its root path."""


@method
def compute_collapsed_log_likelihood(data: Any, p: np.ndarray, indicators: ShiftIndicatorArrays, state: Any) -> Any:
    """Return the log-likelihood with the shift sizes integrated out.

    Fills `state`. If the rate is constant, the rate classes in `indicators` are empty.
    """


@method
def sweep_shifts(
    state: Any,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> Any:
    """Gibbs-sample every branch's optimum shift, and add its conditional probability to `probabilities`."""


@method
def update_paths(state: Any, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int) -> Any:
    """Recompute the messages above nodes `first` and `second`; return the log-likelihood."""


@method
def sweep_classes(
    state: Any,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    prior: RatePrior,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> Any:
    """Gibbs-sample both indicators of every branch, and add its probability of a rate shift to `probabilities`.

    `state` then has a message for every class, and is valid only for `update_class_paths` until it is refilled.
    """


@method
def update_class_paths(state: Any, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int) -> Any:
    """Like `update_paths`, for the messages of every class."""


@method
def compute_relaxed_leave_one_out(
    data: Any, draws: Any, rate_prior: RatePrior, out: np.ndarray, replicates: np.ndarray, rng: np.random.Generator
) -> Any:
    """Like `compute_leave_one_out`, also marginalizing the shifts on the species' terminal branch."""


@method
def draw_shift_sizes(data: Any, draws: Any, with_likelihood: bool, rng: np.random.Generator) -> Any:
    """For each draw, sample the root optimum and the shifts in optimum and slopes from their exact conditional."""
