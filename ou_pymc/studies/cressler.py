"""The simulation study of Cressler, Butler and King (2015): six models on subtrees of a painted tree."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ou_pymc.errors import InputError
from ou_pymc.inference.ml import compute_aicc
from ou_pymc.kernels.binary_tree import LENGTH, REGIME, Forest, build_binary_tree
from ou_pymc.kernels.methods import PREDICTORS
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.panel import MODELS as MODELS
from ou_pymc.kernels.scalar.panel import PARAMETER_COUNTS, fit_panel
from ou_pymc.kernels.scalar.process import DIFFUSION, SCALAR_ROLES, STATIONARY, ProcessConfig
from ou_pymc.kernels.scalar.simulate import ProcessDraws, simulate_traits
from ou_pymc.phylo import Painting, Tree
from ou_pymc.studies.power import estimate_power

REGIMES, OPTIMA = ("A", "B", "C"), np.array([-1.0, 0.0, 1.0])
MEAN_WAITING_TIME = 0.6  # between changes of regime, in tree heights
PARAMETER_RANGE, TIP_COUNT_RANGE = (0.2, 5.0), (10, 50)
ESTIMATE_NAMES = ("eta", "phi", "theta_A", "theta_B", "theta_C")
MAX_ATTEMPTS = 10_000
PAINTING_STREAM, SUBTREE_STREAM = 1, 2  # identifiers of random number streams


def simulate_poisson_painting(tree: Tree, rng: np.random.Generator) -> Painting:
    """Simulate regime changes at a constant rate, each to either other regime, until all 3 regimes occur at tips."""
    for _ in range(MAX_ATTEMPTS):
        change_counts = rng.poisson(tree.length / (MEAN_WAITING_TIME * tree.height))
        nodes = np.repeat(np.arange(tree.num_nodes), change_counts + 1)
        weights = rng.exponential(size=nodes.size)
        lengths = tree.length[nodes] * weights / np.bincount(nodes, weights)[nodes]
        steps, node_regimes, codes = rng.integers(1, 3, nodes.size), [int(rng.integers(3))] * tree.num_nodes, []
        for i, node in enumerate(nodes.tolist()):
            is_first_segment = i == 0 or nodes[i - 1] != node
            node_regimes[node] = (
                node_regimes[max(tree.parent[node], 0)] if is_first_segment else (node_regimes[node] + steps[i]) % 3
            )
            codes.append(node_regimes[node])
        if len({node_regimes[node] for node in tree.tip_nodes}) == 3:
            return Painting.from_segments(tree, nodes, np.array(REGIMES)[codes], lengths, source="a Poisson process")
    raise InputError("No painting of this tree has all three regimes at its tips. Use a tree with longer branches.")


def compute_evenness(amounts: np.ndarray) -> float:
    """Return Shannon's index of `amounts` divided by its maximum, log(3)."""
    return -sum(
        fraction * math.log(fraction) for fraction in (amounts / amounts.sum()).tolist() if fraction > 0
    ) / math.log(3)


@dataclass(frozen=True)
class Subtree:
    """A subset of the tips of a painted tree, rooted at their common ancestor and rescaled to height 1."""

    tips: np.ndarray
    forest: Forest
    shape: dict[str, Any]

    @classmethod
    def draw(cls, painting: Painting, tip_count: int, rng: np.random.Generator) -> Subtree:
        """Sample `tip_count` tips. A sample that lacks a regime is rejected, since OU3 cannot be fitted to it."""
        tree = painting.tree
        tip_regimes = painting.node_regime[tree.tip_nodes]
        for _ in range(MAX_ATTEMPTS):
            tips = np.sort(rng.permutation(tree.num_tips)[:tip_count])
            if (regime_counts := np.bincount(tip_regimes[tips], minlength=3)).all():
                break
        else:
            raise InputError(f"No sample of {tip_count} tips had all three regimes in {MAX_ATTEMPTS:,} tries.")
        nodes = tree.tip_nodes[tips]
        mrca = int(np.flatnonzero(tree.clade_end[: nodes[0] + 1] > nodes[-1])[-1])
        end, first_segment = tree.clade_end[mrca], painting.offsets[mrca + 1] - 1
        offsets = np.maximum(painting.offsets[mrca : end + 1] - first_segment, 0)
        lengths = painting.segment_length[first_segment : first_segment + offsets[-1]] / (
            tree.depth[nodes].max() - tree.depth[mrca]
        )
        lengths[0], species = 0.0, np.arange(tip_count)
        parent, codes = (
            tree.parent[mrca:end] - mrca,
            painting.segment_regime[first_segment : first_segment + offsets[-1]],
        )
        links, spans, source = build_binary_tree(parent, offsets, codes, lengths, nodes - mrca, species, species, True)

        # Sackin's index: the sum of the tip counts of the subtree's branching nodes.
        tip_counts = np.diff(np.searchsorted(tips, tree.tip_range[mrca:end]))[:, 0]
        is_branching = np.bincount(parent[1:][tip_counts[1:] > 0], minlength=tip_counts.size) > 1
        shape = {
            "root": REGIMES[links[REGIME, 0]],
            "imbalance": tip_counts[is_branching].sum() / tip_count / (2 * np.sum(1 / np.arange(2, tip_count + 1))),
            "tip_evenness": compute_evenness(regime_counts),
            "branch_evenness": compute_evenness(np.bincount(links[REGIME], spans[LENGTH], 3)),
        }
        return cls(tips, Forest(links[None], spans[None], np.array([source.size])), shape)

    def simulate(self, eta: float, phi: float, dataset_count: int, rng: np.random.Generator) -> np.ndarray:
        """Simulate traits under OU3 with optima -1, 0 and 1, shape (dataset_count, tip_count)."""
        parameters = np.concatenate([np.zeros(len(SCALAR_ROLES)), np.repeat([eta, 2 * eta / phi**2], 3), OPTIMA])
        likelihood_data = LikelihoodData(
            ProcessConfig(DIFFUSION, STATIONARY, 3), self.forest, np.zeros((PREDICTORS, self.tips.size))
        )
        return simulate_traits(
            likelihood_data,
            ProcessDraws.from_parameters(np.tile(parameters, (dataset_count, 1)), np.zeros(dataset_count, np.int64)),
            rng,
        )

    def fit(self, traits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the best model's index by AICc, the six log-likelihoods, and OU3's `ESTIMATE_NAMES` values.

        The last axis of each array indexes the data sets.
        """
        logliks, estimates = fit_panel(self.forest.links[0], self.forest.spans[0], np.ascontiguousarray(traits.T))
        if not np.isfinite(logliks).all():
            raise InputError("A subtree has tips at distance zero, and so no likelihood. Drop one of them.")
        return compute_aicc(logliks, PARAMETER_COUNTS[:, None], self.tips.size).argmin(0), logliks, estimates


@dataclass(frozen=True, eq=False)
class CresslerDesign:
    """A job in which each task is one (eta, phi, size) triple on one painting, and returns one row per subtree."""

    tree: Tree
    triples: int = 220
    paintings: int = 40
    subtrees: int = 40
    datasets: int = 40
    seed: int = 0

    def __post_init__(self) -> None:
        if self.tree.num_tips < TIP_COUNT_RANGE[1]:
            raise InputError(
                f"The study samples up to {TIP_COUNT_RANGE[1]} tips, but the tree has {self.tree.num_tips}. Use a "
                "larger one."
            )
        if min(self.triples, self.paintings, self.subtrees, self.datasets) < 1:
            raise InputError("The study needs at least one triple, painting, subtree and data set.")

    @cached_property
    def points(self) -> np.ndarray:
        unit_points = scipy.stats.qmc.Sobol(3, scramble=False).random_base2(self.triples.bit_length())[
            1 : self.triples + 1
        ]
        return scipy.stats.qmc.scale(
            unit_points,
            [PARAMETER_RANGE[0], PARAMETER_RANGE[0], TIP_COUNT_RANGE[0]],
            [PARAMETER_RANGE[1], PARAMETER_RANGE[1], TIP_COUNT_RANGE[1] + 1],
        )

    @cached_property
    def painted(self) -> list[Painting]:
        return [
            simulate_poisson_painting(self.tree, np.random.default_rng([self.seed, index, PAINTING_STREAM]))
            for index in range(self.paintings)
        ]

    def __len__(self) -> int:
        return self.triples * self.paintings

    def key(self, task: int) -> dict[str, Any]:
        triple, painting = divmod(task, self.paintings)
        eta, phi, size = self.points[triple].tolist()
        return {"triple": triple, "eta": eta, "phi": phi, "size": int(size), "painting": painting}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        key, rows = self.key(task), []
        truth = np.array([key["eta"], key["phi"], *OPTIMA])[:, None]
        # Triples with equal `size` use the same subtrees.
        subtree_rng = np.random.default_rng([self.seed, key["painting"], SUBTREE_STREAM, key["size"]])
        for index in range(self.subtrees):
            subtree = Subtree.draw(self.painted[key["painting"]], key["size"], subtree_rng)
            winners, _, estimates = subtree.fit(subtree.simulate(key["eta"], key["phi"], self.datasets, rng))
            wins, is_correct = np.bincount(winners, minlength=len(MODELS)).tolist(), winners == MODELS.index("OU3")
            mean_squared_errors = ((estimates - truth) ** 2 @ is_correct / (is_correct.sum() or np.nan)).tolist()
            row = {"subtree": index, **subtree.shape, **dict(zip(MODELS, wins, strict=True))}
            row["power"] = estimate_power(row["OU3"], self.datasets)
            rows.append(
                row | {f"mse_{name}": value for name, value in zip(ESTIMATE_NAMES, mean_squared_errors, strict=True)}
            )
        return rows
