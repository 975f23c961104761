"""NP: independent species, with a mean for each regime. Nothing evolves, and all variation is at the tips."""

import numpy as np
import pymc as pm

import ou_pymc as ou

PERCHES = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}


def build(data):
    tree, y = data.tree, data.values  # y is in the order of tree.tips, with NaN where there is no value
    mean, sd = np.nanmean(y), np.nanstd(y)
    painting = data.paint("ecomorph").relabel(PERCHES)
    with pm.Model(coords={"regime": painting.regimes}) as model:
        sigma2 = pm.LogNormal("sigma2", np.log(sd**2), 2)
        theta = pm.Normal("theta", mean, 2 * sd, dims="regime")
        means, spread = theta[painting.node_regime[tree.tip_nodes]], pm.math.sqrt(sigma2 + data.se**2)
        ou.OrnsteinUhlenbeck(
            "y",
            tree,
            alpha=0,
            sigma2=0,
            theta=0,
            painting=painting,
            root="free",
            x0=0,
            offset=means,
            se=spread,
            observed=y,
        )
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles"), ou.Custom(build), seed=1))
