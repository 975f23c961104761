"""Three optima for a trait relative to body size, with one slope."""

import numpy as np
import pymc as pm

import ou_pymc as ou

PERCHES = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}


def build(data):
    tree, y, size = data.tree, data.values, data.numeric("SVL")  # in the order of tree.tips
    mean, sd = np.nanmean(y), np.nanstd(y)
    painting = data.paint("ecomorph").relabel(PERCHES)
    with pm.Model(coords={"regime": painting.regimes}) as model:
        half_life = pm.LogNormal("half_life", np.log(tree.height / 2), 2)
        alpha = pm.Deterministic("alpha", np.log(2) / half_life)
        sigma2 = pm.LogNormal("sigma2", np.log(sd**2 / tree.height), 2)
        beta = pm.Normal("beta", 0, 2 * sd / size.std())
        # The prior is on where each regime would take a lineage of average size from the root in one tree height.
        reach = pm.Normal("reach", mean, 2 * sd, dims="regime")
        root = reach[painting.regimes.index(painting.root)]
        at_average_size = root + (reach - root) / -pm.math.expm1(-alpha * tree.height)
        theta = pm.Deterministic("theta", at_average_size - beta * size.mean(), dims="regime")
        process = {"alpha": alpha, "sigma2": sigma2, "theta": theta, "painting": painting}
        ou.OrnsteinUhlenbeck("y", tree, offset=beta * size, se=data.se, observed=y, **process)
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles").with_trait("HLL"), ou.Custom(build), seed=1))
