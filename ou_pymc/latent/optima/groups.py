"""Pairwise probabilities of sharing an optimum, from draws of `shift_node` and `shift_optimum`."""

import numpy as np

from ou_pymc.core.draws import Draws, count_draws, select_draws
from ou_pymc.phylo import Dataset, Tree

MAX_MONITORED_SPECIES = 200  # for the between-chain diagnostic on pairs
MAX_OPERATION_COUNT = 2e10  # pairs times draws times optima


def find_node_optima(tree: Tree, draws: Draws, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimum's index and the node below its shift (0 for the root's), each (draws, nodes)."""
    optima, origins = np.zeros((2, count_draws(draws), nodes.size), np.int32)
    for shift_node, optimum_index in zip(
        draws["shift_node"].T[..., None], draws["shift_optimum"].T[..., None], strict=True
    ):
        is_nearer = (origins < shift_node) & (shift_node <= nodes) & (nodes < tree.clade_end[shift_node])
        np.copyto(optima, optimum_index, "unsafe", is_nearer)
        np.copyto(origins, shift_node, "unsafe", is_nearer)
    return optima, origins


def compute_sharing_probabilities(tree: Tree, draws: Draws, nodes: np.ndarray) -> np.ndarray:
    """Return the fraction of draws in which each pair of `nodes` has the same optimum."""
    step = int(nodes.size**2 * draws["optimum"][..., 0].size / MAX_OPERATION_COUNT) + 1
    optima = find_node_optima(tree, select_draws(draws, slice(None, None, step)), nodes)[0]
    pair_counts = np.zeros((nodes.size, nodes.size))
    for optimum in range(optima.max() + 1):
        has_optimum = (optima == optimum).astype(np.float32)
        pair_counts += has_optimum.T @ has_optimum
    return pair_counts / len(optima)


def compute_pair_range(data: Dataset, draws: Draws, chain_count: int) -> float:
    """Return the maximum, over pairs of species, of the between-chain range of their sharing probability."""
    nodes, draws_per_chain = data.tree.tip_nodes[data.observed], count_draws(draws) // chain_count
    nodes = nodes[:: -(-nodes.size // MAX_MONITORED_SPECIES)]
    probabilities = [
        compute_sharing_probabilities(
            data.tree, select_draws(draws, slice(i * draws_per_chain, (i + 1) * draws_per_chain)), nodes
        )
        for i in range(chain_count)
    ]
    return float(np.ptp(probabilities, axis=0).max())
