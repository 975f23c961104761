"""One optimum for the whole tree, with the root drawn from the stationary distribution."""

import numpy as np
import pymc as pm

import ou_pymc as ou


def build(data):
    tree, y = data.tree, data.values  # y is in the order of tree.tips, with NaN where there is no value
    mean, sd = np.nanmean(y), np.nanstd(y)
    with pm.Model() as model:
        half_life = pm.LogNormal("half_life", np.log(tree.height / 2), 2)
        alpha = pm.Deterministic("alpha", np.log(2) / half_life)
        sigma2 = pm.LogNormal("sigma2", np.log(sd**2 / tree.height), 2)
        theta = pm.Normal("theta", mean, 2 * sd)
        ou.OrnsteinUhlenbeck("y", tree, alpha=alpha, sigma2=sigma2, theta=theta, se=data.se, observed=y)
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles"), ou.Custom(build), seed=1))
