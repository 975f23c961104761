"""Posterior trait values at internal nodes (ancestral states) and at tips with missing data."""

from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws
from ou_pymc.core.intervals import get_interval_levels
from ou_pymc.core.types import DrawThinner
from ou_pymc.kernels.methods import compute_node_moments
from ou_pymc.kernels.scalar.simulate import compute_mixture_quantile
from ou_pymc.layout import get_binary_tree_nodes, get_tree
from ou_pymc.phylo import Tree
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MAX_CELL_COUNT = 10_000_000  # nodes times draws


def reconstruct_ancestors(model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
    """Summarize each internal node. With multiple trees, a node is the MRCA of its clade on the first tree."""
    node_table = describe_internal_nodes(model.data.tree)
    draws = thin_draws(int(np.clip(MAX_CELL_COUNT // len(node_table), 100, 1000)))
    return node_table.assign(**summarize_mixture(*compute_moments(model, draws, node_table.index.to_numpy()), prob))


def describe_internal_nodes(tree: Tree) -> pd.DataFrame:
    nodes = np.setdiff1d(np.arange(tree.num_nodes), tree.tip_nodes)
    columns = {
        "clade": [tree.branch_name(node) for node in nodes],
        "species": tree.clade_size[nodes],
        "age": tree.height - tree.depth[nodes],
    }
    return pd.DataFrame(columns, pd.Index(nodes, name="node"))


def predict_missing(model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
    data = model.data
    tips = np.flatnonzero(~data.observed)
    draws = thin_draws(int(np.clip(MAX_CELL_COUNT // max(tips.size, 1), 100, 1000)))
    mean, sd = compute_moments(model, draws, data.tree.tip_nodes[tips])
    offset, error_variance = model.likelihood.compute_tip_effects(draws, tips)
    table = summarize_mixture(mean + offset.T, np.sqrt(sd**2 + error_variance.T), prob)
    return pd.DataFrame(table, pd.Index(data.missing, name="species"))


def compute_moments(model: "Model", draws: Draws, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the conditional means and standard deviations at `nodes`, with a column for each draw."""
    data = model.data
    chains = model.build_chains(draws)
    used_members, members = np.unique(chains.draws.members, return_inverse=True)
    histories = [chains.histories[member] for member in used_members]
    likelihood_data, sources = model.likelihood.build_history_data(histories, includes_unobserved=True)
    node_indices = np.empty((len(histories), nodes.size), np.int64)
    for row, history, source in zip(node_indices, histories, sources, strict=True):
        tree = get_tree(history)
        member_nodes = nodes if tree is data.tree else [tree.mrca(data.tree.clade(node)) for node in nodes]
        row[:] = get_binary_tree_nodes(source)[member_nodes]
    return compute_node_moments(likelihood_data, chains.draws._replace(members=members), node_indices)


def summarize_mixture(mean: np.ndarray, sd: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    """Summarize each row's equally weighted normal mixture, with an interval of probability `prob`."""
    mixture_mean, mixture_sd = mean.mean(1), np.sqrt(mean.var(1) + np.mean(sd**2, axis=1))

    def compute_quantile(level: float) -> np.ndarray:
        return compute_mixture_quantile(mean, sd, level, mixture_mean + mixture_sd * NormalDist().inv_cdf(level))

    lower, upper = map_in_threads(compute_quantile, get_interval_levels(prob))
    return {"mean": mixture_mean, "sd": mixture_sd, "lower": lower, "upper": upper}
