"""Parameters that a process declares with their priors, for one trait or many."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import compute_log_likelihoods
from ou_pymc.kernels.prior import Prior, apply_prior_to_draws
from ou_pymc.parameters.base import PRIOR_DRAW_COUNT, ParameterSet
from ou_pymc.parameters.layout import ParameterLayout
from ou_pymc.parameters.priors import ResolvedPriors, draw_dispersed_start
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model
    from ou_pymc.samplers.nuts import Target

PAIRED_PRIORS = "relative_tip_sd", "relative_noise_sd"  # default priors on standard deviations in the same unit


class DeclaredParameters(ParameterSet):
    @property
    @abstractmethod
    def layout(self) -> ParameterLayout: ...

    @property
    @abstractmethod
    def priors(self) -> ResolvedPriors: ...

    def get_base_name(self, name: str) -> str:
        """The name that the process declared for the parameter `name`, which may be specific to a trait."""
        return name

    def get_row(self, name: str, component: int, quantity: str = "") -> str:
        """The summary row of one component of a parameter, or of a `quantity` with the same labels."""
        return self.layout[name].get_row(component, quantity)

    @property
    def fixed(self) -> set[tuple[str, int]]:
        """The components that the user fixed. Priors are not resolved if the user gave none."""
        return self.priors.fixed if self.spec.hypothesis.priors else set()

    def is_free(self, base_name: str) -> bool:
        """Whether any component of the parameter that the process declared as `base_name` is sampled."""
        return any(self.get_base_name(name) == base_name for name, _, _ in self.priors.free)

    def to_vectors(self, draws: Draws) -> np.ndarray:
        return self.layout.to_vectors(draws)

    def to_draws(self, u: np.ndarray) -> dict[str, np.ndarray]:
        return self.layout.to_draws(apply_prior_to_draws(self.priors.kernel, np.ascontiguousarray(u))[0])

    def compute_coordinates(self, draws: Draws) -> np.ndarray:
        return self.priors.compute_coordinates(draws)

    def list_free_series(self, draws: Draws) -> list[np.ndarray]:
        components = self.layout.split_components(draws)
        return [components[name][i] for name, i, _ in self.priors.free]

    def read_posterior(self, posterior: "xr.Dataset") -> dict[str, np.ndarray]:
        draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
        values = [posterior[v.name].to_numpy().astype(float).reshape(draw_count, -1) for v in self.priors.variables]
        return self.to_draws(self.priors.unconstrain_values(values, draw_count))

    def draw_start(self, rng: np.random.Generator) -> np.ndarray:
        """The initial coordinates of a chain."""
        return draw_dispersed_start(self.priors.kernel, rng)

    def build_kernel_prior(self, prior_only: bool = False) -> Prior:
        return self.priors.kernel

    def log_prior(self, draws: Draws) -> np.ndarray:
        return apply_prior_to_draws(self.priors.kernel, self.compute_coordinates(draws))[1]

    def describe_priors(self) -> pd.DataFrame:
        return pd.DataFrame({"prior": self.priors.describe()}).rename_axis("quantity")

    def draw_expected_counts(self, draws: Draws) -> np.ndarray:
        if variable := next((variable for name, _, variable in self.priors.free if name == "expected"), None):
            from ou_pymc.parameters.user_priors import draw_from_prior

            return draw_from_prior(variable, PRIOR_DRAW_COUNT)
        return draws["expected"][:1]

    def build_target(self, model: "Model", prior_only: bool) -> "Target":
        from ou_pymc.kernels.posterior import build_address_table, transform_positions
        from ou_pymc.samplers.nuts import Target

        if not self.priors.free:
            raise InputError("Every parameter is fixed, so there is nothing to fit. Use loglik, or free one.")
        names = [variable.default_name for _, _, variable in self.priors.free]
        diffusion_count, noise_count = map(names.count, PAIRED_PRIORS)
        pairs = 0, 0, 0
        if diffusion_count == noise_count == len(self.spec.data.each) and not prior_only:
            pairs = names.index(PAIRED_PRIORS[0]), names.index(PAIRED_PRIORS[1]), noise_count
        table = build_address_table(model.likelihood.likelihood_data, self.priors.kernel, not prior_only, pairs)
        function = model.likelihood.compile_posterior()
        return Target(model, len(names), function, table, self.draw_start, partial(transform_positions, pairs=pairs))

    def compute_log_posterior(self, model: "Model", u: np.ndarray) -> np.ndarray:
        p, log_prior = apply_prior_to_draws(self.priors.kernel, u)
        blocks = map_in_threads(
            partial(compute_log_likelihoods, model.likelihood.likelihood_data), np.array_split(p, 4)
        )
        return log_prior + np.concatenate(blocks)

    def compute_prior_reweighting(self, model: "Model", draws: Draws, factors: Mapping[str, float]) -> float:
        """The change in the log evidence if the numbers in the default priors were multiplied by `factors`.

        The coordinates have the same meaning under any defaults, but the marginalized parameters may change.
        """
        variant = model.replace(hypothesis=self.spec.hypothesis.with_defaults(factors)).parameters
        u = self.compute_coordinates(draws)
        (p, density), (new_p, new_density) = (
            apply_prior_to_draws(parameter_set.build_kernel_prior(), u) for parameter_set in (self, variant)
        )
        log_weights = new_density - density
        if not np.array_equal(p, new_p):
            log_weights += model.log_joint({**draws, **self.layout.to_draws(new_p)}) - model.log_joint(draws)
        return float(np.logaddexp.reduce(log_weights) - np.log(log_weights.size))
