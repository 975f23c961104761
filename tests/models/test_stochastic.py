"""Stochastic character maps whose proposals are guided by the trait."""

from dataclasses import replace

import dense_reference
import numpy as np
import pandas as pd
import pymc as pm

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


def test_prior_only_maps_are_independent_of_trait():
    data = ou.example("anoles")
    hypothesis = ou.OU(ou.Stochastic("ecomorph", size=20), defaults=ou.DefaultPriors(centre=0, spread=1))
    first, second = (
        ou.fit(dataset, hypothesis, prior_only=True, draws=50, **FIT_OPTIONS)
        for dataset in (data, data.with_trait("SVL"))
    )
    pd.testing.assert_frame_equal(first.predictive(20), second.predictive(20))


def test_op_draws_follow_map_weights(flower):
    paintings = [ou.Painting.from_clades(flower.tree, {"giant": flower.tree.tips[i : i + 1]}) for i in range(3)]
    params, weights = {"alpha": 0.5, "sigma2": 1e-4, "theta": {"other": 0.0, "giant": 10.0}}, np.array([0.1, 0.7, 0.2])
    bound = ou.OU(paintings, priors=params).bind(flower)
    model = bound.replace(histories=replace(bound.histories, log_weights=np.log(weights))).build_pymc_model()
    means = [dense_reference.compute_tip_moments(flower, painting, **params)[0] for painting in paintings]
    draws = pm.draw(model["y"], 2000, random_seed=1, mode="FAST_COMPILE")
    np.testing.assert_allclose(draws.mean(0), weights @ means, atol=0.3)
