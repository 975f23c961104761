"""Slow dense reference implementations of the vector kernels, with moments from matrix exponentials."""

import mpmath
import numpy as np
from dense_reference import compute_log_density
from scipy.linalg import expm, solve_continuous_lyapunov

import ou_pymc as ou


def to_mpmath(values):
    return np.vectorize(mpmath.mpf, otypes=[object])(np.asarray(values, float))


def compute_transition(alpha, sigma2, time, exact):
    """The transition matrix A and innovation covariance V over `time`, by exponentiating the moment equations."""
    d, eye = len(alpha), np.eye(len(alpha), dtype=int)
    system = np.zeros((d * d + 1, d * d + 1), alpha.dtype)
    system[:-1, :-1], system[:-1, -1] = -np.kron(alpha, eye) - np.kron(eye, alpha), sigma2.ravel()
    exp = (lambda m: np.array(mpmath.expm(mpmath.matrix(m.tolist())).tolist())) if exact else expm
    return exp(-alpha * time), exp(system * time)[:-1, -1].reshape(d, d)


def compute_node_moments(painting, get_regime_params, root_moments, exact=False):
    """The mean (nodes, d) and covariance (nodes, d, nodes, d) of every node.

    `get_regime_params(name)` returns alpha, theta and sigma2. `root_moments` is the root's mean and covariance.
    """
    to_array, tree = to_mpmath if exact else lambda values: np.asarray(values, float), painting.tree
    node_count, d, dtype = tree.num_nodes, len(root_moments[0]), object if exact else float
    mean, cov = np.zeros((node_count, d), dtype), np.zeros((node_count, d, node_count, d), dtype)
    mean[0], cov[0, :, 0] = map(to_array, root_moments)
    for node in range(1, node_count):
        parent = tree.parent[node]
        node_mean, node_cov, branch_transition = mean[parent], cov[parent, :, parent], np.eye(d, dtype=int)
        for i in range(*painting.offsets[node : node + 2]):
            alpha, theta, sigma2 = map(to_array, get_regime_params(painting.regimes[painting.segment_regime[i]]))
            segment_transition, innovation_cov = compute_transition(
                alpha, sigma2, to_array(painting.segment_length[i])[()], exact
            )
            node_mean = theta + segment_transition @ (node_mean - theta)
            node_cov = segment_transition @ node_cov @ segment_transition.T + innovation_cov
            branch_transition = segment_transition @ branch_transition
        for other_node in range(node):
            cov[node, :, other_node] = branch_transition @ cov[parent, :, other_node]
            cov[other_node, :, node] = cov[node, :, other_node].T
        mean[node], cov[node, :, node] = node_mean, node_cov
    return mean, cov


def get_regime_value(value, regime):
    return value[regime] if isinstance(value, dict) and regime in value else value


def compute_trait_moments(painting, root, *, alpha, sigma2, theta, x0=None, exact=False):
    """Mean and covariance of the (tips, traits) matrix, flattened in row-major order."""
    root_params = [np.asarray(get_regime_value(value, painting.root), float) for value in (alpha, theta, sigma2)]
    root_cov = solve_continuous_lyapunov(root_params[0], root_params[2]) if root == "stationary" else 0 * root_params[0]
    root_moments = x0 if root == "free" else root_params[1], root_cov
    mean, cov = compute_node_moments(
        painting, lambda regime: [get_regime_value(v, regime) for v in (alpha, theta, sigma2)], root_moments, exact
    )
    tips = painting.tree.tip_nodes
    return mean[tips].ravel(), cov[tips][:, :, tips].reshape(mean[tips].size, -1)


def compute_regression_moments(
    data, history, root, columns, tracks=(), latent=(), *, exact=False, covariates=None, **params
):
    """Joint mean and covariance of the trait and each latent predictor at the tips, then of the trait at each node.

    The tip entries include measurement error. `columns` maps each direct predictor to its known factor per tip and
    the latent predictor that multiplies it (or None). `covariates` maps the labels in `predictor_beta` to tip values.
    """
    painting = (
        history if isinstance(history, ou.Painting) else ou.Painting.from_nodes(history, ["all"] * history.num_nodes)
    )
    tree, q, slopes = painting.tree, len(latent), params.get("beta", {})
    x0 = np.ravel(params.get("predictor_x0", []))
    predictor_sigma2 = np.reshape(params.get("predictor_sigma2", []), (q, q))

    def get_optimal_slopes(regime):
        return np.array([get_regime_value(slopes, regime)[name] if name in tracks else 0 for name in latent], float)

    def build_regime_params(regime):
        """Return alpha, theta and sigma2 for the state (trait, latent predictors, direct slopes)."""
        trait_alpha, d = get_regime_value(params.get("alpha", 0), regime), 1 + q + len(columns)
        alpha, sigma2 = np.diag([trait_alpha, *[0] * q, *[trait_alpha] * len(columns)]).astype(float), np.zeros((d, d))
        alpha[0, 1 : 1 + q], sigma2[1 : 1 + q, 1 : 1 + q] = -trait_alpha * get_optimal_slopes(regime), predictor_sigma2
        sigma2[0, 0] = get_regime_value(params["sigma2"], regime)
        return (
            alpha,
            [
                get_regime_value(params.get("theta", 0), regime),
                *[0] * q,
                *(get_regime_value(slopes, regime)[c] for c in columns),
            ],
            sigma2,
        )

    (alpha, theta, sigma2), root_slopes = build_regime_params(painting.root), get_optimal_slopes(painting.root)
    root_moments = (
        np.array([params["x0"] if root == "free" else theta[0] + root_slopes @ x0, *x0, *theta[1 + q :]]),
        0 * alpha,
    )
    if root == "stationary":
        root_moments[1][0, 0] = (sigma2[0, 0] + root_slopes @ predictor_sigma2 @ root_slopes) / (2 * alpha[0, 0])
    mean, cov = compute_node_moments(painting, build_regime_params, root_moments, exact)
    n, nodes = tree.num_tips, tree.tip_nodes[[tree.tips.index(name) for name in data.tree.tips]]
    for node in nodes:
        cov[node, 1 : 1 + q, node, 1 : 1 + q] += np.diag([params.get("predictor_noise", {}).get(c, 0) for c in latent])
    for name, coefficients in params.get("predictor_beta", {}).items():
        effects = sum(value * covariates[label] for label, value in coefficients.items())
        mean[nodes, 1 + latent.index(name)] += effects
        for node, effect in zip(nodes, effects, strict=True) if name in tracks else ():
            regime = painting.regimes[painting.node_regime[node]]
            eta = get_regime_value(params["alpha"], regime) * np.mean(
                [member_tree.height for member_tree in data.trees]
            )
            mean[node, 0] += get_regime_value(slopes, regime)[name] * (1 - (1 - np.exp(-eta)) / eta) * effect
    observation_matrix = np.zeros(((1 + q) * n + tree.num_nodes, *mean.shape), mean.dtype)
    offset = np.zeros(n, mean.dtype)
    observation_matrix[(1 + q) * n + np.arange(tree.num_nodes), np.arange(tree.num_nodes), 0] = 1
    for c, (i, node) in ((c, pair) for c in range(1 + q) for pair in enumerate(nodes)):
        observation_matrix[c * n + i, node, c] = 1
    for c, (factor, source) in enumerate(columns.values(), 1 + q):
        if source is None:
            offset = offset + mean[nodes, c] * factor
        else:
            observation_matrix[np.arange(n), nodes, 1 + latent.index(source)] += mean[nodes, c] * factor
    observation_matrix = observation_matrix.reshape(len(observation_matrix), -1)
    error_variances = [
        data.se**2 + params.get("noise", 0),
        *(data.get_errors(name) ** 2 for name in latent),
        np.zeros(tree.num_nodes),
    ]
    cov = observation_matrix @ cov.reshape(mean.size, -1) @ observation_matrix.T + np.diag(
        np.concatenate(error_variances)
    )
    return observation_matrix @ mean.ravel() + np.append(offset, np.zeros(len(cov) - n)), cov


def stack_values(data, latent):
    """Concatenate the tip values of the trait and each latent predictor, with NaN padding for the node entries."""
    return np.concatenate([data.values, *map(data.numeric, latent), np.full(3 * data.tree.num_nodes, np.nan)])


def compute_observed_log_density(values, mean, cov):
    observed = np.flatnonzero(~np.isnan(values))
    residual, cov = values[observed] - mean[observed], cov[np.ix_(observed, observed)]
    if cov.dtype == object:
        return compute_log_density(residual, 0, cov)
    return -0.5 * (np.linalg.slogdet(2 * np.pi * cov)[1] + residual @ np.linalg.solve(cov, residual))


def compute_conditional_moments(values, mean, cov, indices):
    """Mean and covariance of the entries at `indices`, conditional on the entries of `values` that are not NaN."""
    observed = np.flatnonzero(~np.isnan(values))
    gain = np.linalg.solve(cov[np.ix_(observed, observed)], cov[np.ix_(observed, indices)]).T
    return mean[indices] + gain @ (values[observed] - mean[observed]), cov[np.ix_(indices, indices)] - gain @ cov[
        np.ix_(observed, indices)
    ]
