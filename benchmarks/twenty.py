import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.traits import time_fit


def section():
    tree, rng, names = ou.random_tree(500, seed=5), np.random.default_rng(5), [f"y{i}" for i in range(20)]
    template_data = ou.load(tree, pd.DataFrame(rng.normal(size=(500, 20)), tree.tips, names), names)
    loadings = rng.normal(size=(20, 30))
    data = template_data.with_values(
        ou.OU().simulate(template_data, seed=rng, alpha=2, sigma2=loadings @ loadings.T / 30, theta=0)
    )
    for subset in (data.each[0], data.with_trait(names[:2])):
        ou.fit(subset, ou.OU(), seed=0, draws=10, tune=10, progress=False)
    separate_seconds = sum(time_fit(subset, ou.OU(), 1)[0] for subset in data.each)
    joint_seconds, fit = time_fit(data, ou.OU(), 1)
    text = f"""Twenty correlated traits at 500 tips under the default `OU()`, with
    {len(fit.model.parameters.priors.free)} parameters, take {joint_seconds:.0f} CPU seconds
    ({"converged" if fit.converged else "NOT converged"}). That is **{joint_seconds / separate_seconds:.1f} times**
    their twenty separate fits ({separate_seconds:.1f})."""
    return [text]
