"""The parameters of a user's PyMC graph. Each draw also stores `p`, so that the checks need none of the user's code."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.core.outline import COORDINATES, ERROR, LOG_PRIOR, OFFSET, PROCESS, Outline
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.kernels import methods
from ou_pymc.kernels.prior import Prior
from ou_pymc.kernels.traits.multivariate_data import TIP_TERMS
from ou_pymc.layout import History, paint_by_segment
from ou_pymc.parameters.base import ParameterSet

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model
    from ou_pymc.parameters.graph import DensityTerms, ModelGraph
    from ou_pymc.samplers.nuts import Target


class CustomParameters(ParameterSet):
    @property
    def outline(self) -> Outline:
        assert self.spec.outline
        return self.spec.outline

    @property
    def graph(self) -> "ModelGraph":
        if not self.spec.graph_cache:
            self.spec.graph_cache.append(self.spec.hypothesis.build_graph(self.spec.data))
        return self.spec.graph_cache[0]

    @property
    def is_multivariate(self) -> bool:
        return self.spec.likelihood_kind is LikelihoodKind.MULTIVARIATE

    # Kernel inputs

    @cached_property
    def layout_histories(self) -> tuple[Sequence[History], Sequence[str]]:
        painting = paint_by_segment(self.outline.painting) if self.outline.by_branch else self.outline.painting
        return [painting], painting.regimes

    @cached_property
    def offsets(self) -> np.ndarray:
        offsets = np.array(self.outline.offsets)
        offsets[TIP_TERMS] *= self.outline.error is None
        return offsets

    @cached_property
    def table(self) -> np.ndarray:
        values = self.spec.data.values.T
        return np.vstack([values, np.zeros(values.shape) if self.outline.error is None else self.outline.error.T])

    @cached_property
    def tips(self) -> np.ndarray:
        tips = self.table[:, self.spec.data.observed]
        padding = 0 if self.is_multivariate else methods.PREDICTORS - len(tips)
        return np.ascontiguousarray(np.pad(tips, ((0, padding), (0, 0))))

    def to_vectors(self, draws: Draws) -> np.ndarray:
        """The process's parameters, followed by any offsets and error variances of the tips."""
        observed, tip_terms = self.spec.data.observed, [draws[name] for name in (OFFSET, ERROR) if name in draws]
        if self.is_multivariate and tip_terms:  # The kernels read as many tips as they have leaves.
            tip_terms = [
                np.stack(tip_terms, -1)[:, np.argsort(~observed, kind="stable")].reshape(count_draws(draws), -1)
            ]
        else:
            tip_terms = [values[:, observed] for values in tip_terms]
        return np.ascontiguousarray(np.hstack([draws[PROCESS], *tip_terms]))

    def get_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.outline.error is None:
            return draws[OFFSET][:, tips], draws[ERROR][:, tips]
        errors = np.repeat(self.outline.error[None, tips], count_draws(draws), axis=0)
        return np.zeros(errors.shape), errors

    # Coordinates

    def to_draws(self, u: np.ndarray) -> dict[str, np.ndarray]:
        return self.graph.compute_draws(u)

    def compute_coordinates(self, draws: Draws) -> np.ndarray:
        return draws[COORDINATES]

    def list_free_series(self, draws: Draws) -> list[np.ndarray]:
        return [values for values in draws[COORDINATES].T if np.ptp(values) or not self.outline.nuts_obstacle]

    def read_posterior(self, posterior: "xr.Dataset") -> dict[str, np.ndarray]:
        return self.to_draws(self.graph.compute_coordinates(posterior))

    def get_event_variable(self, default_name: str) -> str:
        return self.graph.shifts.name

    def reproduces_draws(self, draws: Draws) -> bool:
        """Whether the graph gives the parameters and densities of `draws` at their coordinates."""
        if COORDINATES not in draws or draws[COORDINATES].shape[1] != self.graph.initial_coordinates.size:
            return False
        return all(
            name in draws and values.shape == draws[name].shape and np.allclose(values, draws[name], equal_nan=True)
            for name, values in self.to_draws(draws[COORDINATES]).items()
        )

    # Prior and posterior density

    def build_kernel_prior(self, prior_only: bool = False) -> Prior:
        return self.graph.build_kernel_prior(with_others=not prior_only)

    def log_prior(self, draws: Draws) -> np.ndarray:
        return draws[LOG_PRIOR]

    def describe_priors(self) -> pd.DataFrame:
        return pd.DataFrame({"prior": self.outline.priors}).rename_axis("quantity")

    def draw_expected_counts(self, draws: Draws) -> np.ndarray:
        return self.outline.prior_counts

    def build_target(self, model: "Model", prior_only: bool, terms: "DensityTerms | None" = None) -> "Target":
        from ou_pymc.samplers.nuts import Target

        center, function = (
            self.graph.initial_coordinates,
            self.graph.compile_callback(terms or (not prior_only, not prior_only)),
        )
        variances = _build_held_out_variances(model)
        return Target(model, center.size, function, variances, lambda rng: center + rng.uniform(-1, 1, center.size))

    def compute_log_posterior(self, model: "Model", u: np.ndarray, terms: "DensityTerms" = (True, True)) -> np.ndarray:
        density, variances = self.graph.compile_density(terms), _build_held_out_variances(model)
        return np.array([density(row, variances)[0] for row in np.ascontiguousarray(u)])


def _build_held_out_variances(model: "Model") -> np.ndarray:
    """The error variance to add at each tip."""
    variances = np.zeros(model.data.tree.num_tips)
    variances[np.flatnonzero(model.data.observed)[list(model.spec.held_out)]] = model.likelihood.held_out_variance
    return variances
