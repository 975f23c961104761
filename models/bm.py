"""Brownian motion: OU with no pull, from a free root."""

import numpy as np
import pymc as pm

import ou_pymc as ou


def build(data):
    tree, y = data.tree, data.values  # y is in the order of tree.tips, with NaN where there is no value
    mean, sd = np.nanmean(y), np.nanstd(y)
    with pm.Model() as model:
        sigma2 = pm.LogNormal("sigma2", np.log(sd**2 / tree.height), 2)
        x0 = pm.Normal("x0", mean, 2 * sd)
        ou.OrnsteinUhlenbeck("y", tree, alpha=0, sigma2=sigma2, theta=0, root="free", x0=x0, se=data.se, observed=y)
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles"), ou.Custom(build), seed=1))
