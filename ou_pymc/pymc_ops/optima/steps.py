"""The step method that `pm.sample` assigns to shared shifts or jumps."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from ou_pymc.errors import InputError
from ou_pymc.kernels.conditional.density import build_branch_draw
from ou_pymc.kernels.conditional.state import build_sampler_state
from ou_pymc.kernels.optima.cluster_gibbs import renumber_optima
from ou_pymc.kernels.optima.optima_mcmc import run_optima_mcmc
from ou_pymc.kernels.optima.shift_likelihood import ShiftData
from ou_pymc.kernels.prior import Prior
from ou_pymc.kernels.relaxed.branches import PARENT_BRANCH
from ou_pymc.kernels.traits.multivariate_data import TRAIT_COUNT
from ou_pymc.kernels.walk import Tempering
from ou_pymc.pymc_ops.optima.variables import OptimaRV, OptimumIndicesRV, SharedIndicatorsRV, SharedRateClassesRV
from ou_pymc.pymc_ops.steps import LOG_DENSITY_STAT, TraitStep


class OptimaStep(TraitStep):
    """Gibbs sweeps over the shifts or jumps, the optima and the rate classes as one block, with `p` fixed."""

    name = "optima_gibbs"
    variable_types, relaxed = (OptimaRV, OptimumIndicesRV, SharedIndicatorsRV, SharedRateClassesRV), True
    stats_dtypes_shapes: ClassVar[dict] = {LOG_DENSITY_STAT: (np.float64, [])}  # type: ignore[misc]
    SWEEPS = 4

    def __init__(self, vars: Any, *, model: Any = None, **keywords: Any) -> None:
        super().__init__(vars, model=model, **keywords)
        model, config = pm.modelcontext(model), self.layout.sampler_inputs.config
        variables = {model.values_to_rvs[value] for value in self.vars}
        dependents = [
            rv
            for rv in (*model.basic_RVs, *model.potentials)
            if rv not in variables and not variables.isdisjoint(ancestors(rv.owner.inputs, model.basic_RVs))
        ]
        if len(dependents) > 1 or len(variables) != 1 + 2 * (config.pool_sizes.size > 0) + (
            config.rates.probability > 0
        ):
            raise InputError(
                "The shifts or jumps, the optima and the rate classes are sampled as one block. Leave all of them "
                "free, and let no variable or potential other than the traits depend on them."
            )

    def get_extra_inputs(self, trait: Any, *variables: Any) -> list[Any]:
        """Return the traits' latent parameters and, if there are optima, the scales of their transform."""
        return [
            *trait.owner.inputs[3:],
            *(rv.owner.inputs[-1] for rv in variables if isinstance(rv.owner.op, OptimaRV)),
        ]

    def step(self, point: Any) -> tuple[Any, list]:
        data, p, optima, indices, shifts, classes, *transform_inputs = self.evaluate_inputs(point)
        (imputed, observed, config), nodes = self.layout.sampler_inputs, self.layout.branches.nodes
        draw = build_branch_draw(nodes, p, *map(np.array, (optima, indices, shifts, classes)))
        indicators, deviations = build_sampler_state(data, draw)
        # The first sweep starts by imputing, so the imputed values need not persist between steps.
        tips, trait_count = imputed.tips.copy(), data.offsets[TRAIT_COUNT]
        np.copyto(tips[:trait_count], data.tips[:trait_count], where=self.layout.present.T)
        deviations = run_optima_mcmc(
            ShiftData(imputed._replace(tips=tips), indicators, deviations, nodes.size),
            observed._replace(tips=data.tips), Prior.from_constants(p), config, Tempering.for_posterior(0),
            np.empty(0), np.empty((0, 0)), 0, np.empty((0, 0)), self.SWEEPS, self.rng, np.empty((1, 0)), np.empty(1),
            np.zeros((2, indicators.classes.size)),
        )[1]  # fmt: skip
        if not optima.size:
            return self.build_step_result(point, indicators.jumped[nodes], indicators.classes[nodes])
        parent_indices = indicators.optimum_indices[config.branches.adjacency[PARENT_BRANCH, nodes]]
        indices = indicators.optimum_indices[np.append(0, nodes)]
        shifts = indices[1:] != parent_indices
        deviations = deviations[renumber_optima(indices)]
        effects, (root_scale, shift_scale) = np.zeros(optima.shape), transform_inputs[0]  # as in `EffectTransform`
        effects[0] = deviations[0] * root_scale
        effects[1 : len(deviations)] = (deviations[1:] - deviations[0]) * shift_scale
        return self.build_step_result(point, effects, indices[1:], shifts, indicators.classes[nodes])
