"""Branch properties that vary between draws: the rate class and the regime.

A branch's rate class is 0 if it is inherited; otherwise it indexes `RATE_FACTORS`, the multipliers of sigma2. A history
has one row per state change, sorted by binary tree node and then by time. The first row is the root's state. Rows with
node -1 are trailing padding.
"""

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import FORK, LENGTH, REGIME, Forest
from ou_pymc.kernels.scalar.gaussian_tree import BRANCH_THETA, A, B, V
from ou_pymc.kernels.scalar.process import ALPHA, ProcessConfig, compute_mean_decay, fill_transitions

CLASS_COUNT, ROOT_CLASS, CLASS_STEP, CLASS_SD = 9, 5, 1.05, 2.0  # step and prior sd are on the log-rate scale
RATE_FACTORS = np.exp(CLASS_STEP * (np.arange(CLASS_COUNT + 1) - ROOT_CLASS))
CLASS_WEIGHTS = np.append(0, np.exp(-0.5 * (np.log(RATE_FACTORS[1:]) / CLASS_SD) ** 2))
CLASS_WEIGHTS /= CLASS_WEIGHTS.sum()
BRANCH_FACTOR = BRANCH_THETA  # work row for each branch's factor; free because rate shifts need no gradient

# Columns of a history: the node below the change, its position as a fraction of the branch from the parent, the new
# state and that state's regime.
NODE, BRANCH_FRACTION, STATE, NEW_REGIME = range(4)


@inline
def get_parent(links: np.ndarray, node: int) -> int:
    return links[FORK, np.uint32((node - 1) >> 1)]


@kernel
def scale_rates(links: np.ndarray, node_count: int, classes: np.ndarray, work: np.ndarray) -> None:
    """After `fill_transitions`, multiply each branch's variance by its assigned or inherited rate factor."""
    work[BRANCH_FACTOR, 0] = 1.0
    for j in range(node_count // 2):
        inherited = work[BRANCH_FACTOR, links[FORK, j]]
        for node in (np.uint32(2 * j + 1), np.uint32(2 * j + 2)):
            factor = RATE_FACTORS[classes[node]] if classes[node] else inherited
            work[BRANCH_FACTOR, node] = factor
            work[V, node] *= factor


@kernel
def expand_rate_classes(rates: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's class from the rows (node, class) of `rates`; an empty array if `rates` has no rows."""
    classes = np.zeros(node_count if rates.shape[0] else 0, np.int8)
    for row in range(rates.shape[0]):
        if rates[row, 0] >= 0:
            classes[rates[row, 0]] = rates[row, 1]
    return classes


@kernel
def fill_node_states(links: np.ndarray, node_count: int, history: np.ndarray, column: int, out: np.ndarray) -> None:
    """Write the value of `column` (STATE or NEW_REGIME) of `history` at each node to `out`."""
    row = 0
    for node in range(node_count):
        value = out[get_parent(links, node)] if node else 0
        while row < history.shape[0] and history[row, NODE] == node:
            value, row = int(history[row, column]), row + 1
        out[node] = value


@kernel
def paint_links(links: np.ndarray, node_count: int, history: np.ndarray) -> np.ndarray:
    """Return a copy of `links` in which each branch has the regime at its end under `history`."""
    links = links.copy()
    fill_node_states(links, node_count, history, NEW_REGIME, links[REGIME])
    return links


@inline
def extend_transition(
    process: ProcessConfig, p: np.ndarray, a: float, b: float, v: float, regime: int, time: float
) -> tuple[float, float, float]:
    """Extend the transition `a, b, v` by a segment of duration `time` in `regime`."""
    alpha_index = ALPHA + regime
    average_decay = compute_mean_decay(p[alpha_index] * time)
    reversion = min(p[alpha_index] * time * average_decay, 1.0)
    added_variance = p[alpha_index + process.regimes] * time * average_decay * (1 - 0.5 * reversion)
    return (
        a * (1 - reversion),
        b * (1 - reversion) + reversion * p[alpha_index + 2 * process.regimes],
        v * (1 - reversion) ** 2 + added_variance,
    )


@inline
def compose_branch_transition(
    process: ProcessConfig, p: np.ndarray, links: np.ndarray, spans: np.ndarray, history: np.ndarray, row: int
) -> tuple[float, float, float, int]:
    """Return `a, b, v` for the branch whose changes start at `history[row]`, and the first row after them."""
    node = int(history[row, NODE])
    regime, length = np.int64(links[REGIME, get_parent(links, node)]), spans[LENGTH, node]
    a, b, v, start = 1.0, 0.0, 0.0, 0.0
    while row < history.shape[0] and history[row, NODE] == node:
        a, b, v = extend_transition(process, p, a, b, v, regime, (history[row, BRANCH_FRACTION] - start) * length)
        regime, start, row = np.int64(history[row, NEW_REGIME]), history[row, BRANCH_FRACTION], row + 1
    a, b, v = extend_transition(process, p, a, b, v, regime, (1 - start) * length)
    return a, b, v, row


@kernel
def fill_history_transitions(
    process: ProcessConfig,
    p: np.ndarray,
    forest: Forest,
    k: int,
    links: np.ndarray,
    history: np.ndarray,
    work: np.ndarray,
) -> None:
    """Run `fill_transitions` on binary tree `k`. Unless `history` is empty, `links` must come from `paint_links`."""
    spans = forest.spans[k]
    fill_transitions(process, p, links, spans, forest.sizes[k], work)
    row = 1
    while row < history.shape[0] and history[row, NODE] > 0:
        node = int(history[row, NODE])
        work[A, node], work[B, node], work[V, node], row = compose_branch_transition(
            process, p, links, spans, history, row
        )
