"""A user's PyMC model, analyzed and compiled to functions of one coordinate vector."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs

from ou_pymc.compilation.linking import link_by_address
from ou_pymc.core.outline import COORDINATES, ERROR, LOG_OTHERS, LOG_PRIOR, NORMALIZER, OFFSET, PROCESS
from ou_pymc.errors import InputError
from ou_pymc.kernels.posterior import NOT_FINITE, SIGNATURE
from ou_pymc.kernels.prior import CUSTOM_FAMILY, STORE, Prior
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS
from ou_pymc.parameters.inspection import find_trait_variable
from ou_pymc.phylo import Dataset
from ou_pymc.pymc_ops.arguments import compile_numba, disable_c_compiler, evaluate_constant
from ou_pymc.pymc_ops.normalization import has_custom_transform, is_normalized
from ou_pymc.pymc_ops.relaxed.variables import RelaxedRV, ShiftIndicatorsRV, ShiftSizesRV

# Whether a density includes (the other observed variables, the trait), in addition to the priors and potentials.
type DensityTerms = tuple[bool, bool]


class ModelGraph:
    """The coordinates are the unconstrained values of the free variables, apart from any shifts and their sizes."""

    def __init__(self, model: pm.Model, data: Dataset) -> None:
        self.model, self.trait = model, find_trait_variable(model, data)
        self.layout, self.is_relaxed = self.trait.owner.op.layout, isinstance(self.trait.owner.op, RelaxedRV)
        self.p, self.offset, self.error = self.trait.owner.inputs[2:5]
        self.shifts: Any = self.trait.owner.inputs[-1] if self.is_relaxed else None
        self.free = [rv for rv in model.free_RVs if rv is not self.shifts and not isinstance(rv.owner.op, ShiftSizesRV)]
        if not (self.free or self.is_relaxed):
            raise InputError("The model has no free variable, so there is nothing to fit. Give something a prior.")
        self.other_observed = [rv for rv in model.observed_RVs if rv is not self.trait]
        excluded = {*model.basic_RVs} - {*self.free}
        self.named_variables = self.free + [
            variable for variable in model.deterministics if not excluded & {*ancestors([variable], model.basic_RVs)}
        ]
        if self.is_relaxed:
            self.p = self._insert_expected_shifts()
        self._compiled: dict[Any, Any] = {}

    def _insert_expected_shifts(self) -> Any:
        shifts, model = self.shifts, self.model
        if shifts not in model.free_RVs or not isinstance(shifts.owner.op, ShiftIndicatorsRV):
            raise InputError("In a Custom model, shifts must be an ou.ShiftIndicators.")
        terms = [
            self.p,
            self.offset,
            self.error,
            *(i for rv in (*self.free, *self.other_observed) for i in rv.owner.inputs),
        ]
        if shifts in ancestors([*terms, *model.potentials]) or any(
            rv in model.discrete_value_vars for rv in self.values
        ):
            raise InputError("With shifts, every other variable must be continuous, and none may depend on them.")
        return self.p[EXPECTED_SHIFTS].set(shifts.owner.inputs[-1].sum())

    @property
    def values(self) -> list[Any]:
        return [self.model.rvs_to_values[rv] for rv in self.free]

    @cached_property
    def initial_point(self) -> dict[str, np.ndarray]:
        with disable_c_compiler():
            point = self.model.initial_point(0)
        return {value.name: point[value.name] for value in self.values}

    @cached_property
    def initial_coordinates(self) -> np.ndarray:
        return np.concatenate([np.empty(0), *(np.ravel(value) for value in self.initial_point.values())]).astype(float)

    def substitute_coordinates(self, outputs: list[Any]) -> tuple[Any, list[Any]]:
        """A symbolic vector `u`, and `outputs` with the value variables replaced by slices of `u`."""
        u, replacements, offset = pt.dvector("u"), {}, 0
        for value, start in zip(self.values, self.initial_point.values(), strict=True):
            coordinates = u[offset : offset + start.size].reshape(start.shape) if start.ndim else u[offset]
            replacements[value], offset = coordinates.astype(value.dtype), offset + start.size
        shared = {
            variable: pt.constant(variable.get_value())
            for variable in graph_inputs(outputs)
            if isinstance(variable, SharedVariable) and isinstance(variable, pt.TensorVariable)
        }
        return u, graph_replace(outputs, replacements | shared, strict=False)

    def _build_logp(self, variables: list[Any]) -> Any:
        return pt.as_tensor(self.model.logp(variables) if variables else 0.0).astype("float64")

    def _build_base_density(self, with_others: bool) -> Any:
        return self._build_logp([*self.free, *self.model.potentials, *(self.other_observed if with_others else ())])

    @cached_property
    def unnormalized(self) -> list[Any]:
        """The free variables whose prior is not known to integrate to 1."""
        return [rv for rv in self.free if not is_normalized(rv, self.model)]

    @property
    def has_forward_prior(self) -> bool:
        """Whether forward sampling draws from the prior. It ignores potentials and transforms."""
        return not (self.model.potentials or any(has_custom_transform(rv, self.model) for rv in self.free))

    def _build_normalizer(self) -> Any:
        """A log-density with the same integral as the model without the trait.

        Normalized priors on which no other term depends integrate to 1. Standard normals replace them, since they
        may be hard to sample without data.
        """
        terms = [*self.unnormalized, *self.model.potentials, *self.other_observed]
        required = set(ancestors(terms))
        total = self._build_logp(
            [*(rv for rv in self.free if rv in required), *self.model.potentials, *self.other_observed]
        )
        for rv, value in zip(self.free, self.values, strict=True):
            if rv not in required:
                total += pm.logp(pm.Normal.dist(self.initial_point[value.name], 1), value).sum()
        return total

    @cached_property
    def constant_error(self) -> np.ndarray | None:
        """Each tip's error variance, if that is constant and there is no offset."""
        if not all(isinstance(source, Constant) for source in graph_inputs([self.offset, self.error])):
            return None
        offset, error = evaluate_constant([self.offset, self.error])
        return None if offset.any() else error

    def compile_density(self, terms: DensityTerms) -> Any:
        """The compiled log-density and gradient, as a function of `u` and an additional error variance per tip."""
        if terms not in self._compiled:
            held_out_variances, (u, total) = self.build_symbolic_density(terms)
            outputs = [total, pt.grad(total, u)]
            self._compiled[terms] = compile_numba([u, held_out_variances], outputs)
        return self._compiled[terms]

    def build_symbolic_density(self, terms: DensityTerms) -> tuple[Any, tuple[Any, Any]]:
        held_out_variances = pt.dvector("held_out_variances")
        total = self._build_normalizer() if terms == NORMALIZER else self._build_base_density(terms[0])
        if terms[1]:
            node = self.trait.owner
            p, offset, error = self.model.replace_rvs_by_values([self.p, self.offset, self.error])
            value = self.model.rvs_to_values[self.trait]
            total += _logprob(
                node.op,
                [value],
                *node.inputs[:2],
                p,
                offset,
                error + (held_out_variances[:, None] if error.ndim > 1 else held_out_variances),
                *node.inputs[5:],
            )
        u, (total,) = self.substitute_coordinates([total])
        return held_out_variances, (u, total)

    def compile_callback(self, terms: DensityTerms) -> Any:
        """`compile_density` as the C function that NUTS calls, with the additional error variances as its data."""
        if ("callback", terms) not in self._compiled:
            compiled_density = link_by_address(self.compile_density(terms).vm.jit_fn, vectors=2)
            tip_count = self.layout.observed_mask.size

            def log_posterior(
                coordinate_count: int, position: Any, gradient: Any, value: Any, held_out_variances: Any
            ) -> int:
                total, derivatives = compiled_density(
                    numba.carray(position, (coordinate_count,)),
                    numba.carray(held_out_variances, (tip_count,), np.float64),
                )
                checksum = value[0] = total.item()
                for j in range(coordinate_count):
                    gradient[j] = derivatives[j]
                    checksum += derivatives[j]
                return 0 if math.isfinite(checksum) else NOT_FINITE

            self._compiled["callback", terms] = numba.cfunc(SIGNATURE)(log_posterior)
        return self._compiled["callback", terms]

    def build_kernel_prior(self, with_others: bool) -> Prior:
        """The prior for the shift sampler, which needs no gradient. Its C function computes all of `p`."""
        if ("prior", with_others) not in self._compiled:
            tip_terms = (
                [] if self.constant_error is not None else map(self.layout.select_observed, (self.offset, self.error))
            )
            (full_vector,) = self.model.replace_rvs_by_values([pt.concatenate([self.p, *tip_terms])])
            u, outputs = self.substitute_coordinates([self._build_base_density(with_others), full_vector])
            function = compile_numba([u], outputs)
            compiled_density, coordinate_count = (
                link_by_address(function.vm.jit_fn, vectors=1),
                self.initial_coordinates.size,
            )
            vector_size = function(self.initial_coordinates)[1].size

            def log_prior(position: Any, work: Any) -> float:
                total, p = compiled_density(numba.carray(position, (coordinate_count,)))
                for index in range(vector_size):
                    work[2 * coordinate_count + index] = p[index]
                return total.item()

            doubles = numba.types.CPointer(numba.double)
            compiled: Any = numba.cfunc(numba.double(doubles, doubles))(log_prior)
            coordinates = np.column_stack(
                [np.full(coordinate_count, CUSTOM_FAMILY), self.initial_coordinates, np.ones(coordinate_count)]
            )
            tape = np.array([(STORE, index, index, 0, 0) for index in range(vector_size)], float)
            self._compiled["prior", with_others] = (
                compiled,
                Prior(coordinates, tape, vector_size, max(vector_size, coordinate_count), compiled.address),
            )
        return self._compiled["prior", with_others][1]

    @cached_property
    def _recorder(self) -> tuple[list[str], Callable]:
        recorded = {variable.name: variable for variable in self.named_variables} | {PROCESS: self.p}
        if self.constant_error is None:
            recorded |= {OFFSET: self.offset, ERROR: self.error}
        values = self.model.replace_rvs_by_values(list(recorded.values()))
        u, outputs = self.substitute_coordinates(
            [*values, self._build_base_density(False), self._build_logp(self.other_observed)]
        )
        return [*recorded, LOG_PRIOR, LOG_OTHERS], compile_numba([u], outputs)

    def compute_draws(self, u: np.ndarray) -> dict[str, np.ndarray]:
        """The named variables, and the quantities that the checks need, at each row of `u`."""
        names, function = self._recorder
        columns = zip(*map(function, np.ascontiguousarray(u)), strict=True)
        return {name: np.array(column) for name, column in zip(names, columns, strict=True)} | {COORDINATES: u}

    def compute_coordinates(self, posterior: Any) -> np.ndarray:
        """`u` for each draw of a `posterior` that PyMC sampled."""
        transforms = self.model.rvs_to_transforms
        forward = [transform.forward(rv, *rv.owner.inputs) if (transform := transforms[rv]) else rv for rv in self.free]
        function = pm.compile(self.free, pt.concatenate([pt.zeros(0), *(value.ravel() for value in forward)]))
        draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
        draws = [posterior[rv.name].to_numpy().astype(rv.dtype) for rv in self.free]
        draws = [values.reshape(draw_count, *values.shape[2:]) for values in draws]
        return np.array([function(*(values[row] for values in draws)) for row in range(draw_count)], float)
