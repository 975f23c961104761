"""A model's resolved priors: the free variables, and the map from their values to the parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy

from ou_pymc.core.draws import Draws
from ou_pymc.display import format_number
from ou_pymc.errors import InputError
from ou_pymc.kernels.prior import BETA, CUSTOM_FAMILY, LOG_NORMAL, LOGIT_NORMAL, Prior
from ou_pymc.parameters.arithmetic import Tape
from ou_pymc.parameters.declaration import POINT_MASS, ComponentContext, DataScales, FreeVariable, Parameterization
from ou_pymc.parameters.layout import LayoutEntry, ParameterLayout


class PriorEntry(NamedTuple):
    """The prior of some `components` of a parameter: `form` is a free `variable`, or else is `fixed_value`."""

    parameter: str
    components: tuple[int, ...]
    form: Parameterization
    variable: FreeVariable | None
    fixed_value: float = 0.0
    label: str = ""
    description: str = ""
    is_user_prior: bool = True


@dataclass(frozen=True, eq=False)
class ResolvedPriors:
    layout: ParameterLayout
    scales: DataScales
    entries: tuple[PriorEntry, ...]

    @classmethod
    def resolve(
        cls,
        layout: ParameterLayout,
        scales: DataScales,
        user_priors: Mapping[str, Any],
        layout_entries: Iterable[LayoutEntry] | None = None,
    ) -> ResolvedPriors:
        selected = layout.values() if layout_entries is None else layout_entries
        return cls(
            layout, scales, tuple(item for entry in selected for item in _resolve_entries(entry, scales, user_priors))
        )

    def fix_component(self, name: str, component: int, value: float) -> ResolvedPriors:
        """A copy in which `component` of `name`, which must have a default prior, is fixed at `value`."""
        entries = []
        for prior_entry in self.entries:
            if prior_entry.parameter == name and component in prior_entry.components:
                entries.append(PriorEntry(name, (component,), Parameterization(), None, value))
                prior_entry = prior_entry._replace(
                    components=tuple(index for index in prior_entry.components if index != component)
                )
            entries += [prior_entry] if prior_entry.components else []
        return replace(self, entries=tuple(entries))

    @property
    def variables(self) -> list[FreeVariable]:
        return [prior_entry.variable for prior_entry in self.entries if prior_entry.variable]

    @cached_property
    def free(self) -> list[tuple[str, int, FreeVariable]]:
        """The parameter, component and variable of each coordinate."""
        return [(item.parameter, i, item.variable) for item in self.entries if item.variable for i in item.components]

    @cached_property
    def fixed(self) -> set[tuple[str, int]]:
        """The components that the user fixed."""
        return {
            (item.parameter, i)
            for item in self.entries
            if item.is_user_prior and not item.variable
            for i in item.components
        }

    def _iterate_components(
        self, resolved: Mapping[str, Sequence[Any]]
    ) -> Iterator[tuple[PriorEntry, ComponentContext]]:
        """Each component in dependency order: after preceding parameters and its value in the root regime."""
        root_regime = self.scales.root_regime
        for name, entry in self.layout.items():
            priors_by_component = {
                i: prior_entry
                for prior_entry in self.entries
                if prior_entry.parameter == name
                for i in prior_entry.components
            }
            regimes = {
                i: root_regime if (regime := entry.get_regime(i)) is None else regime for i in priors_by_component
            }
            for i in sorted(priors_by_component, key=lambda i: (regimes[i] != root_regime, i)):
                yield priors_by_component[i], ComponentContext(self.scales, resolved, i, regimes[i])

    def apply(self, values: Sequence[Any]) -> dict[str, list[Any]]:
        """Each parameter's components, from the free variables' `values`: numbers, arrays, tensors or registers."""
        free_values = {(name, i): value for (name, i, _), value in zip(self.free, values, strict=True)}
        resolved: dict[str, list[Any]] = {}
        for prior_entry, context in self._iterate_components(resolved):
            value = prior_entry.form.compute_parameter(
                free_values.get((prior_entry.parameter, context.component), prior_entry.fixed_value), context
            )
            component_count = len(self.layout[prior_entry.parameter].indices)
            resolved.setdefault(prior_entry.parameter, [None] * component_count)[context.component] = value
        return resolved

    def compute_coordinates(self, draws: Draws) -> np.ndarray:
        """The samplers' coordinates of `draws`, of shape (draw_count, coordinate_count)."""
        resolved = self.layout.split_components(draws)
        values = {
            (prior_entry.parameter, context.component): prior_entry.form.compute_quantity(
                resolved[prior_entry.parameter][context.component], context
            )
            for prior_entry, context in self._iterate_components(resolved)  # type: ignore[arg-type]
            if prior_entry.variable
        }
        columns = [
            np.column_stack([values[item.parameter, i] for i in item.components])
            for item in self.entries
            if item.variable
        ]
        return self.unconstrain_values(columns, next(iter(resolved.values())).shape[1])

    def unconstrain_values(self, values: Sequence[np.ndarray], draw_count: int) -> np.ndarray:
        """The coordinates of each free variable's `values`, which have shape (draw_count, component_count)."""
        columns = [np.empty((draw_count, 0))]
        for variable, variable_draws in zip(self.variables, values, strict=True):
            if variable.family == CUSTOM_FAMILY:
                from ou_pymc.parameters.user_priors import unconstrain_user_values

                columns.append(unconstrain_user_values(variable, variable_draws))
            elif variable.family in (LOGIT_NORMAL, BETA):
                columns.append(scipy.special.logit(variable_draws))
            else:
                columns.append(np.log(variable_draws) if variable.family == LOG_NORMAL else variable_draws)
        return np.hstack(columns)

    @cached_property
    def kernel(self) -> Prior:
        """The priors in the kernels' format. User-supplied distributions are compiled here."""
        coordinates = np.array(
            [
                (variable.family, variable.mean, variable.sd[i] if isinstance(variable.sd, tuple) else variable.sd)
                for _, i, variable in self.free
            ],
            float,
        ).reshape(-1, 3)
        address, tape = 0, Tape(len(coordinates))
        if (is_user_prior := coordinates[:, 0] == CUSTOM_FAMILY).any():
            from ou_pymc.parameters.user_priors import compile_user_priors

            address, coordinates[is_user_prior, 1] = compile_user_priors(
                tuple(variable for variable in self.variables if variable.family == CUSTOM_FAMILY), is_user_prior
            )
        for index, value in self.layout.iterate_values(self.apply(tape.inputs)):
            tape.store(index, value)
        return Prior(coordinates, tape.to_array(), self.layout.size, len(coordinates), address)

    def describe(self) -> dict[str, str]:
        descriptions = {}
        for prior_entry in (prior_entry for prior_entry in self.entries if prior_entry.label):
            descriptions[prior_entry.label] = prior_entry.description
            if prior_entry.variable and prior_entry.variable.family == CUSTOM_FAMILY:
                from ou_pymc.parameters.user_priors import describe_user_prior

                descriptions[prior_entry.label] = describe_user_prior(prior_entry.variable)
            if prior_entry.is_user_prior and (location := self.describe_intercept(prior_entry.parameter)):
                descriptions[prior_entry.label] += f", for {location}"
        return descriptions

    def describe_intercept(self, name: str) -> str:
        """The predictor values at which a user's prior on the intercept `name` applies; empty for other names."""
        spec, predictors = self.layout[name].spec, self.scales.terms.labels
        return f"the intercept at {' = '.join(predictors)} = 0" if predictors and spec.is_intercept else ""


def _resolve_entries(entry: LayoutEntry, scales: DataScales, user_priors: Mapping[str, Any]) -> Iterator[PriorEntry]:
    """One entry for all components, or one per component if the user's prior is a mapping by label."""
    spec = entry.spec
    name = next((name for name in spec.forms if name in user_priors), "")
    groups = [(tuple(range(len(entry.indices))), "", user_priors.get(name))]
    if isinstance(prior := user_priors.get(name), Mapping):
        if not spec.dims:
            raise InputError(f"This hypothesis has a single {name}. Give it one prior, not one a regime.")
        priors_by_component = entry.index_by_component(prior)
        groups = [((i,), f"_{label}", priors_by_component.get(i)) for i, label in enumerate(entry.labels)]

    for components, suffix, prior in groups:
        component_count, dim = len(components), None if suffix else "_".join(spec.dims) or None
        if prior is None:
            prior_label, description, form, variable_name, family, mean, sd = spec.default(scales)
            variable = (
                None
                if family == POINT_MASS
                else FreeVariable(
                    variable_name + suffix, component_count, dim, family, mean, sd, default_name=variable_name
                )
            )
            yield PriorEntry(
                spec.name,
                components,
                form,
                variable,
                mean,
                prior_label and prior_label + suffix,
                description,
                is_user_prior=False,
            )
        elif isinstance(prior, Real):
            (low, high), value = spec.forms[name].support, float(prior)
            if not (low < value < high or (spec.has_closed_support and value in (low, high) and np.isfinite(value))):
                raise InputError(f"{name} must lie between {low} and {high}, not at {prior}.")
            yield PriorEntry(
                spec.name, components, spec.forms[name], None, value, name + suffix, f"fixed at {format_number(value)}"
            )
        else:
            variable = FreeVariable(
                name + suffix, component_count, dim, CUSTOM_FAMILY, user_prior=prior, support=spec.forms[name].support
            )
            yield PriorEntry(spec.name, components, spec.forms[name], variable, label=name + suffix)


def draw_dispersed_start(prior: Prior, rng: np.random.Generator) -> np.ndarray:
    """Initial coordinates: a draw from each normal prior, and the jittered centre of any other."""
    family, mean, sd = prior.coordinates.T
    return mean + np.where(
        (family == CUSTOM_FAMILY) | (family == BETA), rng.uniform(-1, 1, mean.size), sd * rng.standard_normal(mean.size)
    )
