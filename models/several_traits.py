"""Several traits with correlated changes, a half-life each, and an optimum for each perch."""

import numpy as np
import pymc as pm

import ou_pymc as ou

PERCHES = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}


def build(data):
    tree, y, traits = data.tree, data.values, len(data.traits)  # a row for each of tree.tips, a column a trait
    mean, sd = np.nanmean(y, axis=0), np.nanstd(y, axis=0)
    painting = data.paint("ecomorph").relabel(PERCHES)
    with pm.Model(coords={"regime": painting.regimes, "trait": data.traits}) as model:
        pull = np.log(2) / pm.LogNormal("half_life", np.log(tree.height / 2), 1, dims="trait")
        rate = pm.LogNormal.dist(np.log(sd / np.sqrt(tree.height)), 1)
        root = pm.math.expand_packed_triangular(traits, pm.LKJCholeskyCov("root", 1, traits, rate, compute_corr=False))
        theta = pm.Normal("theta", mean, 3 * sd, dims=("regime", "trait"))
        process = {"alpha": pull * np.eye(traits), "sigma2": root @ root.T, "theta": theta, "painting": painting}
        ou.MultivariateOrnsteinUhlenbeck("y", tree, se=data.se, observed=y, **process)
    return model


if __name__ == "__main__":
    print(ou.fit(ou.example("anoles").with_trait(["SVL", "hindlimb"]), ou.Custom(build), seed=1))
