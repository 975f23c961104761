"""Two optima: twig anoles against the rest."""

import numpy as np
import pymc as pm

import ou_pymc as ou

PERCHES = {"CG": "other", "TC": "other", "Tw": "twig", "TG": "other", "GB": "other", "Tr": "other"}


def build(data):
    tree, y = data.tree, data.values  # y is in the order of tree.tips, with NaN where there is no value
    mean, sd = np.nanmean(y), np.nanstd(y)
    painting = data.paint("ecomorph").relabel(PERCHES)
    with pm.Model(coords={"regime": painting.regimes}) as model:
        half_life = pm.LogNormal("half_life", np.log(tree.height / 2), 2)
        alpha = pm.Deterministic("alpha", np.log(2) / half_life)
        sigma2 = pm.LogNormal("sigma2", np.log(sd**2 / tree.height), 2)
        # Under weak selection optima lie far outside the data, so the prior is on where each regime would
        # take a lineage from the root in one tree height.
        reach = pm.Normal("reach", mean, 2 * sd, dims="regime")
        root = reach[painting.regimes.index(painting.root)]
        theta = pm.Deterministic("theta", root + (reach - root) / -pm.math.expm1(-alpha * tree.height), dims="regime")
        ou.OrnsteinUhlenbeck(
            "y", tree, alpha=alpha, sigma2=sigma2, theta=theta, painting=painting, se=data.se, observed=y
        )
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles"), ou.Custom(build), seed=1))
