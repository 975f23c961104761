"""The directions in parameter space along which the history sampler makes joint proposals."""

import numpy as np

from ou_pymc.likelihoods.base import Likelihood
from ou_pymc.parameters.declared import DeclaredParameters
from ou_pymc.parameters.multivariate import MultivariateParameters


def compute_level_directions(parameters: DeclaredParameters) -> np.ndarray:
    """The changes in the coordinates that raise all optima by one, a row for each trait; then, if slopes differ by
    regime, those that raise each direct slope about its predictor's mean.

    There are none if the root is free or if those parameters have a user's prior.
    """
    spec, hypothesis = parameters.spec, parameters.spec.hypothesis
    has_slopes = hypothesis.slopes_by_regime
    if spec.root == "free" or hypothesis.priors.keys() & ({"theta", "beta"} if has_slopes else {"theta"}):
        return np.zeros((0, len(parameters.priors.free)))
    optima = [name for name in parameters.layout if parameters.get_base_name(name) == "theta"]
    means = parameters.priors.scales.predictor_values[: spec.terms.direct if has_slopes else 0].mean(1)
    draws = parameters.to_draws(np.tile(parameters.priors.kernel.coordinates[:, 1], (1 + len(optima) + means.size, 1)))
    for row, name in enumerate(optima, 1):
        draws[name][row] += 1
    for column, mean in enumerate(means):
        draws["theta"][2 + column] -= mean
        draws["beta"][2 + column, column :: len(spec.terms.labels)] += 1
    u = parameters.compute_coordinates(draws)
    return u[1:] - u[0]


def find_optimum_coordinates(likelihood: Likelihood) -> np.ndarray | None:
    """The indices of the optima's coordinates, (traits, regimes), if the sampler can marginalize them."""
    parameters = likelihood.parameters
    if not isinstance(parameters, MultivariateParameters) or likelihood.likelihood_data.state is not None:
        return None
    if "theta" not in parameters.first.layout or "theta" in parameters.spec.hypothesis.priors:
        return None
    names = np.array([name for name, _, _ in parameters.priors.free])
    optima = (parameters.marginals.get_name("theta", trait) for trait in range(parameters.trait_count))
    return np.array([np.flatnonzero(names == name) for name in optima])
