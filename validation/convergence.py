"""True and false positive rates for the detection of shared optima."""

import numpy as np
import pandas as pd

import ou_pymc as ou
from validation.common import fit_with_rng, format_percent, run_trials

TIP_COUNT, TRAIT_COUNT, SEPARATION, ETA, REPLICATE_COUNT = 100, 4, 4.0, 10.0, 20
TRAIT_NAMES, CONVERGENT = [f"y{i}" for i in range(TRAIT_COUNT)], ou.Shifts(convergent=True)


def simulate_tree_with_clades(rng):
    """A Yule tree, and nine clades of three to eight species, none the sister or the niece of another."""
    while True:
        tree, selected_nodes = ou.random_tree(TIP_COUNT, seed=rng), []
        for node in rng.permutation(np.flatnonzero((tree.clade_size >= 3) & (tree.clade_size <= 8))):
            pairs = [(tree.parent[a], b) for other in selected_nodes for a, b in ((node, other), (other, node))]
            if not any(ancestor <= descendant < tree.clade_end[ancestor] for ancestor, descendant in pairs):
                selected_nodes.append(node)
        if len(selected_nodes) >= 9:
            return tree, [tree.clade(node) for node in selected_nodes[:9]]


def draw_optima(rng, truth):
    """Return nine optima in stationary standard deviations, for a root optimum of 0.

    If `truth` is "convergent", they repeat three vertices of a regular simplex whose fourth is the root's optimum.
    Otherwise they are independent, at the same root mean squared distance from it.
    """
    if truth == "convergent":
        corners = (
            np.linalg.cholesky((np.eye(3) + 1) / 2) @ np.linalg.qr(rng.normal(size=(TRAIT_COUNT, TRAIT_COUNT)))[0][:3]
        )
        return np.tile(SEPARATION * corners, (3, 1))
    return rng.normal(size=(9, TRAIT_COUNT)) * SEPARATION / np.sqrt(TRAIT_COUNT)


def compute_pairwise_f1(shares_optimum, groups):
    first, second = np.triu_indices(len(groups), 1)
    predicted, actual = shares_optimum[first, second], groups[first] == groups[second]
    return 2 * np.sum(predicted & actual) / (predicted.sum() + actual.sum())


def run_trial(rng, truth):
    tree, shifted_clades = simulate_tree_with_clades(rng)
    cholesky = np.linalg.cholesky(0.7 * np.eye(TRAIT_COUNT) + 0.3)
    template_data = ou.load(
        tree, pd.DataFrame(rng.normal(size=(TIP_COUNT, TRAIT_COUNT)), tree.tips, TRAIT_NAMES), TRAIT_NAMES
    )
    if truth == "BM":
        values = ou.BM().simulate(template_data, seed=rng, sigma2=cholesky @ cholesky.T, x0=0)
    else:
        shifts = dict(zip(shifted_clades, draw_optima(rng, truth) @ cholesky.T, strict=True))
        values = ou.Shifts().simulate(
            template_data, seed=rng, alpha=ETA, sigma2=2 * ETA * cholesky @ cholesky.T, theta=0, shifts=shifts
        )
    result, groups = fit_with_rng(template_data.with_values(values), CONVERGENT, rng), np.zeros(TIP_COUNT, int)
    for index, clade in enumerate(shifted_clades):
        groups[np.isin(tree.tips, clade)] = 1 + index % 3
    shares_optimum, is_shifted = result.shared_optima().to_numpy() > 0.5, groups > 0
    scores = {
        "f1": compute_pairwise_f1(shares_optimum, groups),
        "moved": compute_pairwise_f1(shares_optimum[is_shifted][:, is_shifted], groups[is_shifted]),
    }
    return scores | {"claimed": result.convergent.supported, "converged": result.converged}


def summarize_anoles_fit():
    data = ou.example("anoles").with_trait(["SVL", "HL", "HLL", "FLL", "LAM", "TL"])
    result, ecomorphs = ou.fit(data, CONVERGENT, seed=1, progress=False), data.table.ecomorph.to_numpy()
    probabilities, same_ecomorph = result.shared_optima().to_numpy(), ecomorphs[:, None] == ecomorphs
    groups = result.painting().tip_regimes.to_numpy()
    off_diagonal = ~np.eye(data.n, dtype=bool)
    log_factor, error = result.convergent.evidence
    table = pd.crosstab(groups, ecomorphs)
    return [
        f"""On the six measurements of the 82 anoles, without their ecomorphs, the default fit
        {"converges" if result.converged else "does NOT converge"}, and its four chains agree on every pair's
        probability of sharing an optimum within **{result.convergence.pair_gap:.2f}**. Two species of one ecomorph
        share one with probability {probabilities[same_ecomorph & off_diagonal].mean():.2f}, and two of different
        ecomorphs with {probabilities[~same_ecomorph].mean():.2f}. The log Bayes factor for convergence is
        {log_factor:.1f} ± {error:.1f}. The groups match the ecomorphs with a pairwise F1 of
        **{compute_pairwise_f1(groups[:, None] == groups, ecomorphs):.2f}**:""",
        [{"Group": name, **row} for name, row in table.astype(int).to_dict("index").items()],
    ]


def section():
    table = run_trials(
        run_trial,
        [{"truth": truth} for truth in ("convergent", "independent shifts", "BM")],
        REPLICATE_COUNT,
        seed=2027,
    )
    convergent = table[table.truth == "convergent"]
    return [
        f"""In each of {REPLICATE_COUNT} Yule trees of {TIP_COUNT} tips, nine clades of 3 to 8 species shift in
        {TRAIT_COUNT} correlated traits, with eta {ETA:g}. They reach three optima three times each, {SEPARATION:g}
        stationary standard deviations from each other and from the root's; or else nine, as far from the root's on
        average; or the traits are Brownian. Two species are said to share an optimum if the default fit puts that above
        one half. Where they converge, the pairwise F1 is **{convergent.f1.mean():.2f}** on average, and
        {convergent.moved.mean():.2f} among the species that shifted.""",
        [
            {
                "Truth": truth,
                "Convergence claimed": format_percent(rows.claimed),
                "Converged": format_percent(rows.converged),
            }
            for truth, rows in table.groupby("truth", sort=False)
        ],
        *summarize_anoles_fit(),
    ]
