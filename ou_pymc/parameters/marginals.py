"""The parameters and priors that multiple traits take from the same hypothesis on each trait alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ou_pymc.core.draws import Row, format_row_name
from ou_pymc.errors import InputError
from ou_pymc.parameters.declaration import ComponentContext, Parameterization, ParameterSpec
from ou_pymc.parameters.priors import PriorEntry
from ou_pymc.parameters.univariate import UnivariateParameters

QUANTITIES_BY_TRAIT = ("theta", "x0", "beta", "trend", "sigma2", "noise", "expected_tip")
ALPHA_QUANTITIES = ("alpha", "half_life", "half_life_share", "eta")


def select_trait_priors(priors: Mapping[str, Any], traits: Sequence[str], trait: str) -> dict[str, Any]:
    """The `priors` that apply to `trait`. A dict whose keys are all `traits` has a prior for each that it names."""
    selected = {}
    for name, prior in priors.items():
        if not (isinstance(prior, Mapping) and prior.keys() <= set(traits)):
            selected[name] = prior
        elif trait in prior:
            selected[name] = prior[trait]
    return selected


@dataclass(frozen=True, eq=False)
class Marginals:
    """A parameter of trait `t` is named `name[t]`, unless it is `common` to all traits or `omitted`."""

    parameter_sets: tuple[UnivariateParameters, ...]
    common: frozenset[str]
    omitted: frozenset[str]

    def __post_init__(self) -> None:
        for name in self.common & self.parameter_sets[0].layout.keys():
            forms = self.parameter_sets[0].layout[name].spec.forms
            priors = [[marginal.spec.hypothesis.priors.get(form) for form in forms] for marginal in self.parameter_sets]
            if any(a is not b and a != b for other in priors for a, b in zip(other, priors[0], strict=True)):
                raise InputError(f"The traits have one {name}, which takes one prior. For one each, use pull='each'.")

    def add_suffix(self, text: str, base_name: str, trait: int) -> str:
        """`text` with the trait's name appended, if the parameter `base_name` differs among traits."""
        if base_name in self.common or len(self.parameter_sets) == 1:
            return text
        trait_name = self.parameter_sets[trait].spec.data.trait.replace("/", "|").replace("::", ":")  # as PyMC allows
        return f"{text}[{trait_name}]"

    def get_name(self, base_name: str, trait: int) -> str:
        return self.add_suffix(base_name, base_name, trait)

    @cached_property
    def keys(self) -> dict[str, tuple[str, int]]:
        """Each parameter's base name and trait, in an order in which the priors can be applied."""
        return {
            self.get_name(base_name, trait): (base_name, trait)
            for base_name in self.parameter_sets[0].layout
            if base_name not in self.omitted
            for trait in range(1 if base_name in self.common else len(self.parameter_sets))
        }

    @property
    def declarations(self) -> list[ParameterSpec]:
        """The marginal parameters' specifications. Each has its name as its role, and keeps its parameterizations."""
        bases = {name: self.parameter_sets[trait].layout[base].spec for name, (base, trait) in self.keys.items()}
        return [
            replace(base, name=name, role=name, forms=base.forms and {**base.forms, name: base.forms[base.name]})
            for name, base in bases.items()
        ]

    def select_trait(self, context: ComponentContext, trait: int) -> ComponentContext:
        """`context` with the scales of one trait, and its parameters under their base names."""
        parameters = self.parameter_sets[trait]
        names = {base_name: self.get_name(base_name, trait) for base_name in parameters.layout}
        values = {base_name: context.resolved[name] for base_name, name in names.items() if name in context.resolved}
        return context._replace(scales=parameters.scales, resolved=values)

    def iterate_prior_entries(self) -> Iterator[PriorEntry]:
        for name, (base_name, trait) in self.keys.items():
            for prior in (
                candidate for candidate in self.parameter_sets[trait].priors.entries if candidate.parameter == base_name
            ):
                variable = prior.variable
                variable = variable and variable._replace(name=self.add_suffix(variable.name, base_name, trait))
                form = replace(prior.form, affine=self._bind_affine(prior.form, trait))
                label = prior.label and self.add_suffix(prior.label, base_name, trait)
                yield prior._replace(parameter=name, form=form, variable=variable, label=label)

    def _bind_affine(self, form: Parameterization, trait: int) -> Callable[[ComponentContext], Any]:
        return lambda context: form.affine(self.select_trait(context, trait))

    def get_row(self, row: str, trait: int) -> str:
        """The row of the joint summary that corresponds to `row` in one trait's."""
        quantity, label = (row.quantity, row.label) if isinstance(row, Row) else (row, None)
        is_by_trait = quantity in QUANTITIES_BY_TRAIT or (quantity in ALPHA_QUANTITIES and "alpha" not in self.common)
        if len(self.parameter_sets) == 1 or not is_by_trait:
            return row
        return format_row_name(quantity, ", ".join(filter(None, [label, self.parameter_sets[trait].spec.data.trait])))
