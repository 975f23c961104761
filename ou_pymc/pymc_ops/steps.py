"""The base class of the step methods for latent variables on the tree."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, Competence
from pytensor.graph.traversal import ancestors

from ou_pymc.errors import InputError

# The name of the sampler statistic. `lp` would collide with that of NUTS, and either might be overwritten.
LOG_DENSITY_STAT = "sweep_lp"


def find_dependent_trait(variable: Any, model: pm.Model, requires_shifts: bool) -> Any:
    """Return the single trait variable that depends on the latent `variable`."""
    dependents = [
        rv for rv in (*model.basic_RVs, *model.potentials) if variable in ancestors(rv.owner.inputs, model.basic_RVs)
    ]
    trait = dependents[0] if len(dependents) == 1 else None
    layout = None if trait is None else getattr(trait.owner.op, "layout", None)
    if (
        trait is None
        or layout is None
        or (requires_shifts and getattr(layout, "branches", None) is None)
        or trait.ndim > trait.owner.op.ndim_supp
    ):
        raise InputError(
            f"{variable.name} must be the shifts of one RelaxedOrnsteinUhlenbeck and of nothing else. For "
            "other uses, make it a pm.Bernoulli."
        )
    return trait


class TraitStep(BlockedStep):
    """A step method for the latent variables of one trait, conditional on the values of all other variables."""

    variable_types: ClassVar[tuple[type, ...]]
    relaxed: ClassVar[bool] = False  # whether the trait must be one that takes shifts
    default_blocked = True

    def __init__(self, vars: Any, *, model: Any = None, rng: Any = None, compile_kwargs: Any = None, **_: Any) -> None:
        model = pm.modelcontext(model)
        self.vars = pm.util.get_value_vars_from_user_vars(vars, model)
        variables = {type(rv.owner.op): rv for rv in map(model.values_to_rvs.get, self.vars)}
        if len(variables) < len(self.vars):
            raise InputError("A model can sample one set of shifts. For more, make the others pm.Bernoulli.")
        self.rng = np.random.default_rng(rng)
        latent_variables = [variables[op_type] for op_type in self.variable_types if op_type in variables]
        self.names, trait = (
            [model.rvs_to_values[rv].name for rv in latent_variables],
            find_dependent_trait(latent_variables[0], model, self.relaxed),
        )
        self.layout = trait.owner.op.layout
        conditions = self.layout.get_conditioning_values(trait, model.rvs_to_values[trait])
        self.conditioning_count, outputs = (
            len(conditions),
            model.replace_rvs_by_values([*conditions, *self.get_extra_inputs(trait, *latent_variables)]),
        )
        options = {"on_unused_input": "ignore", **(compile_kwargs or {})}
        self.inputs = [value.name for value in model.value_vars]
        self.get_conditioning_values = pm.compile(model.value_vars, outputs, **options)
        if LOG_DENSITY_STAT in self.stats_dtypes_shapes:
            self.compute_log_density = pm.compile(model.value_vars, model.logp(), **options)

    def get_extra_inputs(self, trait: Any, *variables: Any) -> list[Any]:
        """Return further tensors for `evaluate_inputs` to evaluate."""
        return []

    def evaluate_inputs(self, point: Any) -> tuple[Any, ...]:
        """Return the likelihood data, `p`, and the values of `get_extra_inputs` at `point`."""
        values = self.get_conditioning_values(*(point[name] for name in self.inputs))
        return (
            self.layout.build_likelihood_data(*values[: self.conditioning_count]),
            values[0].copy(),
            *values[self.conditioning_count :],
        )

    def build_step_result(self, point: Any, *values: np.ndarray) -> tuple[Any, list]:
        """Return the result of `step`: `point` updated with `values`, and the sampler statistics."""
        point = point | {name: value.astype(point[name].dtype) for name, value in zip(self.names, values, strict=False)}
        records_density = LOG_DENSITY_STAT in self.stats_dtypes_shapes
        return point, [
            {LOG_DENSITY_STAT: float(self.compute_log_density(*(point[name] for name in self.inputs)))}
            if records_density
            else {}
        ]

    @classmethod
    def competence(cls, var: Any, has_grad: bool) -> Competence:  # type: ignore[override]
        is_supported = var.owner is not None and isinstance(var.owner.op, cls.variable_types)
        return Competence.IDEAL if is_supported else Competence.INCOMPATIBLE
