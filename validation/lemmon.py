import numpy as np

import ou_pymc as ou
from ou_pymc.studies.cressler import simulate_poisson_painting
from validation.common import simulate_dataset


def section():
    rng, tree = np.random.default_rng(1), ou.random_tree(80, seed=1)
    painting = simulate_poisson_painting(tree, rng)
    ou_params, rates = {"alpha": 2, "sigma2": 4, "theta": {"A": -3, "B": 0, "C": 3}}, {"A": 1, "B": 4, "C": 16}
    models = {
        "BM": (ou.BM(noise=False), {"sigma2": 4, "x0": 0}),
        "OU1": (ou.OU(noise=False), ou_params | {"theta": 0}),
        "OU3": (ou.OU(painting, noise=False), ou_params),
        "OU3+noise": (ou.OU(painting, noise=True), ou_params | {"noise": 0.25}),
        "OU3+rates": (ou.OU(painting, vary=["sigma2"], noise=False), ou_params | {"sigma2": rates}),
    }
    data = simulate_dataset(ou.BM(), tree, rng, sigma2=1, x0=0)
    generating_fits = {
        name: ou.fit_ml(data, hypothesis.with_priors(**params)) for name, (hypothesis, params) in models.items()
    }
    table = ou.misspecification(
        generating_fits, {name: hypothesis for name, (hypothesis, _) in models.items()}, 50
    ).table
    formatted_cells = table.apply(lambda row: f"{row.bias:+.2f}, {row.width:.1f}, {row.coverage:.0%}", axis=1)
    errors = ou.shift_errors(ou.random_tree(100, seed=1), size=40).table
    error_table = errors.apply(lambda row: f"{row.false:.2f}, {row.missed:.2f}", axis=1).unstack("scenario", sort=False)
    parts = [
        f"""`misspecification` on an 80-tip tree with three regimes, 50 data sets from each generating model (rows)
        fitted by each model (columns). Cells give the median bias, the median width of the 95% interval, and its
        coverage. Alpha is 2, sigma2 4 (1, 4 and 16 by regime), the optima -3, 0 and 3, and the noise variance 0.25.
        The medians of duplicate runs were never more than {table.disagreement.max():.3f} of posterior probability
        apart."""
    ]
    for quantity in ("alpha", "sigma2", "theta[C]"):
        parts += [f"For `{quantity}`:", formatted_cells.xs(quantity, level="quantity").unstack("fitted").fillna("")]
    return [
        *parts,
        """`shift_errors` on a 100-tip tree with three true shifts of 5 stationary standard deviations, eta 2, and 40
        data sets a scenario: mean false shifts, and mean missed ones. Tip error is half a stationary standard
        deviation; the rate differs tenfold in a third of the tree.""",
        error_table,
    ]
