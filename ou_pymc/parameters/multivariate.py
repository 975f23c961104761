"""The declared parameters of multiple traits: those of each marginal model, and those that couple the traits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import list_pair_labels
from ou_pymc.kernels.methods import ERROR, VALUE
from ou_pymc.kernels.traits import multivariate_data as kernel
from ou_pymc.parameters import matrices
from ou_pymc.parameters.declaration import ParameterSpec
from ou_pymc.parameters.declared import DeclaredParameters
from ou_pymc.parameters.event_scales import UNIVARIATE_EVENT_SCALES, get_event_scale, write_event_variances
from ou_pymc.parameters.layout import ParameterLayout
from ou_pymc.parameters.marginals import Marginals
from ou_pymc.parameters.priors import ResolvedPriors
from ou_pymc.parameters.standard import NOISE, SIGMA2
from ou_pymc.parameters.univariate import UnivariateParameters

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


@dataclass(frozen=True, eq=False)
class MultivariateParameters(DeclaredParameters):
    """Each trait takes its priors from `marginal_models`, the same hypothesis on that trait alone."""

    marginal_models: tuple["Model", ...]

    @property
    def trait_count(self) -> int:
        return len(self.marginal_models)

    @property
    def first(self) -> UnivariateParameters:
        """The parameters of the first trait alone, which have the same structure as any other's."""
        return self.marginal_models[0].univariate_parameters

    @cached_property
    def has_noise_matrix(self) -> bool:
        """Whether the noise is correlated among traits. It is not if the user gave a prior on a rate or a noise."""
        hypothesis = self.spec.hypothesis
        has_user_prior = hypothesis.priors.keys() & {*SIGMA2.forms, *NOISE.forms, "stationary_variance"}
        return self.spec.noisy and self.trait_count > 1 and not (hypothesis.independent or has_user_prior)

    @cached_property
    def marginals(self) -> Marginals:
        common = {"expected"} | ({"alpha"} if self.spec.hypothesis.pull != "each" else set())
        omitted = UNIVARIATE_EVENT_SCALES | ({"noise"} if self.has_noise_matrix else set())
        return Marginals(
            tuple(model.univariate_parameters for model in self.marginal_models), frozenset(common), omitted
        )

    def get_base_name(self, name: str) -> str:
        return self.marginals.keys.get(name, (name, 0))[0]

    def get_row(self, name: str, component: int, quantity: str = "") -> str:
        if name not in self.marginals.keys:
            return name
        base_name, trait = self.marginals.keys[name]
        return self.marginals.get_row(self.first.layout[base_name].get_row(component, quantity), trait)

    # Data

    @cached_property
    def table(self) -> np.ndarray:
        trait_count = self.trait_count
        table = np.zeros((2 * trait_count, self.spec.data.tree.num_tips))
        table[:trait_count] = np.nan
        for i, model in enumerate(self.marginal_models):
            observed = model.data.observed
            table[i, observed], table[trait_count + i, observed] = model.parameters.tips[[VALUE, ERROR]]
        return np.vstack([table, self.first.predictor_table])

    @cached_property
    def tips(self) -> np.ndarray:
        return np.ascontiguousarray(self.table[:, self.spec.data.observed])

    # Layout of `p`

    @cached_property
    def _matrix_layout(self) -> tuple[np.ndarray, int]:
        """`offsets`, and the number of elements of `p` that those matrices occupy."""
        layout, regime_count = self.first.layout, len(self.spec.histories.regimes)
        alpha_count, rate_count = (
            regime_count if name in layout and layout[name].labels else 1 for name in ("alpha", "sigma2")
        )
        alpha_side = 1 if self.spec.hypothesis.pull == "shared" else self.trait_count
        return kernel.compute_default_offsets(
            self.trait_count, regime_count, alpha_side, alpha_count, rate_count, len(self.spec.terms.labels)
        )

    @property
    def offsets(self) -> np.ndarray:
        return self._matrix_layout[0]

    @cached_property
    def coupling_parameters(self) -> list[ParameterSpec]:
        """The parameters that no marginal model has."""
        events = self.spec.events
        return [*matrices.declare_coupling_parameters(self), *([get_event_scale(events)] if events else [])]

    def _write_matrices(
        self, values: Mapping[str, Sequence[Any]], builder: matrices.MatrixTapeBuilder
    ) -> matrices.MatrixTapeBuilder:
        if self.spec.events:
            write_event_variances(self, values, builder)
        return matrices.write_matrices(self, values, builder)

    @cached_property
    def _layout_and_tape(self) -> tuple[ParameterLayout, np.ndarray]:
        spec, d, offsets, marginals = self.spec, self.trait_count, self.offsets.tolist(), self.marginals
        axes = {"regime": spec.histories.regimes, "predictor": spec.terms.labels}
        axes |= {"pair": list_pair_labels(spec.data.traits), "entry": tuple(map(str, range(d * (d + 1) // 2 - 1)))}
        lengths = {"theta": len(spec.histories.regimes), "x0": 1, "beta": len(spec.terms.labels)}
        starts = {"theta": offsets[kernel.THETA], "x0": offsets[kernel.X0], "beta": offsets[kernel.BETA]}
        roles = {"expected": range(offsets[kernel.EXPECTED], offsets[kernel.EXPECTED] + 1)}
        if spec.hypothesis.pull == "shared":
            roles["alpha"] = range(offsets[kernel.ALPHA], offsets[kernel.ALPHA] + offsets[kernel.ALPHA_COUNT])
        for name, (base_name, trait) in marginals.keys.items():
            if (role := self.first.layout[base_name].spec.role) in starts:
                roles[name] = range(starts[role] + trait, starts[role] + d * lengths[role], d)
        declarations = [*marginals.declarations, *self.coupling_parameters]
        builder = matrices.MatrixTapeBuilder(d, self._matrix_layout[1])
        sizes = {parameter.name: int(np.prod([len(axes[dim]) for dim in parameter.dims])) for parameter in declarations}
        for name in (name for name in sizes if name not in roles):
            roles[name] = range(builder.allocate(sizes[name]), builder.size)
        first_implied_index = builder.size
        self._write_matrices({name: [0.5] * size for name, size in sizes.items()}, builder)  # Records the tape.
        roles[""] = range(builder.size)

        def iterate_implied_values(values: Mapping[str, Any]) -> Iterable[tuple[int, Any]]:
            return self._write_matrices(values, matrices.MatrixTapeBuilder(d, first_implied_index)).values

        constants = {role: value for role, value in spec.process.constants.items() if role in roles}
        layout = ParameterLayout(declarations, axes, roles.__getitem__, constants, iterate_implied_values)
        return layout, np.array(builder.instructions, np.int64)

    @property
    def layout(self) -> ParameterLayout:
        return self._layout_and_tape[0]

    @property
    def matrix_tape(self) -> np.ndarray:
        return self._layout_and_tape[1]

    # Priors

    @cached_property
    def priors(self) -> ResolvedPriors:
        coupling = [self.layout[declaration.name] for declaration in self.coupling_parameters]
        coupling_priors = ResolvedPriors.resolve(self.layout, self.first.scales, {}, coupling).entries
        return ResolvedPriors(
            self.layout, self.first.scales, (*self.marginals.iterate_prior_entries(), *coupling_priors)
        )

    def draw_start(self, rng: np.random.Generator) -> np.ndarray:
        """Halfway from the prior mean to a prior draw, whose matrices may be nearly singular."""
        return (super().draw_start(rng) + self.priors.kernel.coordinates[:, 1]) / 2
