"""Slow dense reference implementations of the scalar kernels, and random edge-case trees on which to compare them."""

import mpmath
import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal

import ou_pymc as ou

mpmath.mp.dps = 60


def make_edge_case_tree(rng, tips=9, shortest=None):
    """A tree with fossils, polytomies, unary nodes and zero-length internal branches.

    If `shortest` is given, about 40% of the branches have 1 to 5 times that length.
    """

    def draw_length(is_internal):
        if shortest and rng.random() < 0.4:
            return shortest * rng.uniform(1, 5)
        return 0.0 if is_internal and rng.random() < 0.15 else rng.uniform(0.05, 1)

    clades = [f"t{i}:{draw_length(False)!r}" for i in rng.permutation(tips)]
    while len(clades) > 3:
        child_count = rng.choice([1, 2, 2, 2, 3])
        rng.shuffle(clades)
        clades = [*clades[child_count:], f"({','.join(clades[:child_count])}):{draw_length(True)!r}"]
    return ou.Tree.from_newick(f"({','.join(clades)});")


def make_random_painting(tree, rng, regimes="ABC"):
    """A painting with changes at nodes and inside branches, in which every regime occurs at a tip."""
    nodes = np.repeat(np.arange(tree.num_nodes), np.append(1, rng.integers(1, 4, tree.num_nodes - 1)))
    weights = rng.uniform(0.2, 1, nodes.size)
    lengths = tree.length[nodes] * weights / np.bincount(nodes, weights)[nodes]
    names = rng.choice(list(regimes), nodes.size)
    names[np.searchsorted(nodes, tree.tip_nodes[: len(regimes)], "right") - 1] = list(regimes)
    return ou.Painting.from_segments(tree, nodes, names, lengths)


def make_random_data(tree, rng, missing=2, se=True):
    values = rng.normal(size=tree.num_tips)
    values[tree.num_tips - missing :] = np.nan
    table = pd.DataFrame(
        {"y": values, "se": rng.uniform(0, 0.3, values.size), "x": rng.normal(3, 1, values.size)}, tree.tips
    )
    return ou.load(tree, table, "y", se="se" if se else None)


def compute_node_moments(history, root="stationary", *, sigma2, alpha=0, theta=0, x0=None, offsets=None, exact=False):
    """Mean (nodes,) and covariance (nodes, nodes), by composing the OU transitions along each branch.

    `offsets[node]` is added to the optimum on the branch above `node`. `exact` selects 60-digit arithmetic.
    """
    to_number, exp = (mpmath.mpf, mpmath.exp) if exact else (float, np.exp)
    painting = (
        history if isinstance(history, ou.Painting) else ou.Painting.from_nodes(history, ["all"] * history.num_nodes)
    )
    tree = painting.tree
    offsets = np.zeros(tree.num_nodes) if offsets is None else offsets

    def get_regime_value(value, regime):
        return to_number(value[regime] if isinstance(value, dict) else value)

    mean, cov = np.zeros(tree.num_nodes, object), np.zeros((tree.num_nodes,) * 2, object)
    mean[0] = to_number(x0) if root == "free" else get_regime_value(theta, painting.root) + offsets[0]
    cov[0, 0] = (
        get_regime_value(sigma2, painting.root) / (2 * get_regime_value(alpha, painting.root))
        if root == "stationary"
        else to_number(0)
    )
    for node in range(1, tree.num_nodes):
        parent = tree.parent[node]
        node_mean, node_variance, branch_decay = mean[parent], cov[parent, parent], to_number(1)
        for i in range(*painting.offsets[node : node + 2]):
            regime, t = painting.regimes[painting.segment_regime[i]], to_number(painting.segment_length[i])
            rate, decay = get_regime_value(alpha, regime), exp(-get_regime_value(alpha, regime) * t)
            node_mean = decay * node_mean + (1 - decay) * (get_regime_value(theta, regime) + offsets[node])
            node_variance = decay**2 * node_variance + get_regime_value(sigma2, regime) * (
                (1 - decay**2) / (2 * rate) if rate else t
            )
            branch_decay *= decay
        cov[node, :node] = cov[:node, node] = branch_decay * cov[parent, :node]
        mean[node], cov[node, node] = node_mean, node_variance
    return (mean, cov) if exact else (mean.astype(float), cov.astype(float))


def compute_tip_moments(data, history=None, root="stationary", *, noise=0, beta=None, **params):
    """Mean and covariance of the observed species, in the order of `data.species`."""
    history = history or data.tree
    tree = getattr(history, "tree", history)
    nodes = tree.tip_nodes[[tree.tips.index(name) for name in data.species]]
    mean, cov = compute_node_moments(history, root, **params)
    mean = mean[nodes] + sum(slope * data.numeric(name)[data.observed] for name, slope in (beta or {}).items())
    return mean, cov[np.ix_(nodes, nodes)] + np.diag(data.se[data.observed] ** 2 + noise)


def compute_log_density(y, mean, cov):
    if cov.dtype != object:
        return multivariate_normal(mean, cov).logpdf(y)
    matrix, residual = mpmath.matrix(cov.tolist()), mpmath.matrix((y - mean).tolist())
    quadratic_form = (residual.T * mpmath.lu_solve(matrix, residual))[0]
    return -(quadratic_form + mpmath.log(mpmath.det(matrix)) + len(y) * mpmath.log(2 * mpmath.pi)) / 2


def compute_log_likelihood(data, history=None, root="stationary", **params):
    return compute_log_density(data.values[data.observed], *compute_tip_moments(data, history, root, **params))


def compute_leave_one_out(y, components):
    """log p(y_i
    y_-i) under an equally weighted mixture of normal `components`, each a (mean, cov) pair.
    """

    def compute_mixture_log_density(indices):
        return mpmath.log(
            sum(
                mpmath.exp(compute_log_density(y[indices], mean[indices], cov[np.ix_(indices, indices)]))
                for mean, cov in components
            )
        )

    all_indices = np.arange(len(y))
    joint = compute_mixture_log_density(all_indices)
    return np.array([float(joint - compute_mixture_log_density(np.delete(all_indices, i))) for i in all_indices])


def compute_shift_design(data, root, alpha):
    """The change in each species' mean per unit shift of the optimum at each node, shape (species, nodes)."""
    tree = data.tree
    clade_masks = [
        (node <= np.arange(tree.num_nodes)) & (np.arange(tree.num_nodes) < end)
        for node, end in enumerate(tree.clade_end)
    ]
    options = {"alpha": alpha, "sigma2": 1, "x0": 0}
    return np.transpose(
        [compute_tip_moments(data, None, root, offsets=1.0 * clade_mask, **options)[0] for clade_mask in clade_masks]
    )


def shuffle_children(tree, rng):
    """Return `tree` with the children of every node in random order."""
    children = [[] for _ in tree.parent]
    for node in range(1, tree.num_nodes):
        children[tree.parent[node]].append(node)

    def format_newick(node):
        subtree = (
            f"({','.join(format_newick(child) for child in rng.permutation(children[node]))})" if children[node] else ""
        )
        return f"{subtree or tree.clade(node)[0]}:{float(tree.length[node])!r}"

    return ou.Tree.from_newick(format_newick(0) + ";")
