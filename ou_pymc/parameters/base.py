"""The interface of a parameter set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ou_pymc.core.convergence import Convergence
from ou_pymc.core.draws import Draws
from ou_pymc.core.spec import ModelSpec
from ou_pymc.kernels.prior import Prior
from ou_pymc.kernels.scalar.process import ProcessConfig
from ou_pymc.layout import History, get_root_code

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model
    from ou_pymc.samplers.nuts import Target

EMPTY_MATRIX_TAPE = np.empty((0, 4), np.int64)
PRIOR_DRAW_COUNT = 4000  # of the expected number of shifts, if it has a prior


@dataclass(frozen=True, eq=False)
class ParameterSet(ABC):
    """Converts among the samplers' coordinates `u`, named draws and the kernels' vector `p`, and holds the prior."""

    spec: ModelSpec

    # Kernel inputs

    @cached_property
    def layout_histories(self) -> tuple[Sequence[History], Sequence[str]]:
        """The histories to lay out, and the regimes that `p` has parameters for."""
        histories = self.spec.histories
        return self.spec.data.trees if histories.sampled else histories.members, histories.regimes

    @cached_property
    def kernel_process(self) -> ProcessConfig:
        return ProcessConfig(self.spec.process.kind, get_root_code(self.spec.root), len(self.layout_histories[1]))

    @property
    @abstractmethod
    def tips(self) -> np.ndarray:
        """The kernels' table of values, error variances and predictors, with a column for each observed species."""

    @property
    def table(self) -> np.ndarray:
        """For the multivariate likelihood, `tips` with a column for every tip of the tree."""
        raise NotImplementedError

    @property
    def offsets(self) -> np.ndarray:
        """For the multivariate likelihood, the sizes of the matrices in `p` and their offsets."""
        raise NotImplementedError

    @property
    def matrix_tape(self) -> np.ndarray:
        """For the multivariate likelihood, the matrix operations that complete `p`."""
        return EMPTY_MATRIX_TAPE

    @abstractmethod
    def to_vectors(self, draws: Draws) -> np.ndarray:
        """`p` for each draw, of shape (draw_count, len(p))."""

    def get_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The offsets and error variances of `tips` under each draw, if they do not follow from `p`."""
        return None

    # Coordinates

    @abstractmethod
    def to_draws(self, u: np.ndarray) -> dict[str, np.ndarray]:
        """The named draws at each row of `u`."""

    @abstractmethod
    def compute_coordinates(self, draws: Draws) -> np.ndarray:
        """`u` for each draw, (draws, coordinates)."""

    @abstractmethod
    def list_free_series(self, draws: Draws) -> list[np.ndarray]:
        """The draws of each sampled scalar, for convergence diagnostics."""

    @abstractmethod
    def read_posterior(self, posterior: "xr.Dataset") -> dict[str, np.ndarray]:
        """The named draws in a posterior that `pm.sample` returned."""

    def get_event_variable(self, default_name: str) -> str:
        """The name of the PyMC variable that holds the shift indicators."""
        return default_name

    def assess_convergence(
        self,
        draws: Draws,
        stats: Mapping[str, np.ndarray],
        chain_count: int,
        latent_series: Sequence[np.ndarray] = (),
        branch_gap: float = 0.0,
    ) -> Convergence:
        """Of the free parameters and of `latent_series`, which summarize the latent variables."""
        groups = self.list_free_series(draws), latent_series
        free, latent = ([values.reshape(chain_count, -1) for values in group] for group in groups)
        return Convergence.from_series(free, latent, int(np.sum(stats.get("diverging", 0))), branch_gap)

    # Prior and posterior density

    @abstractmethod
    def build_kernel_prior(self, prior_only: bool = False) -> Prior: ...

    @abstractmethod
    def log_prior(self, draws: Draws) -> np.ndarray:
        """At each draw, with respect to `u`."""

    @abstractmethod
    def describe_priors(self) -> pd.DataFrame:
        """A row for each quantity that has a prior, with its description in the column `prior`."""

    @abstractmethod
    def draw_expected_counts(self, draws: Draws) -> np.ndarray:
        """Prior draws of the expected number of shifts; a single value if it is fixed."""

    def compute_prior_reweighting(self, model: "Model", draws: Draws, factors: Mapping[str, float]) -> float:
        """The change in the log evidence if the numbers in any default priors were multiplied by `factors`."""
        return 0.0

    @abstractmethod
    def build_target(self, model: "Model", prior_only: bool) -> "Target":
        """The log posterior density and its gradient, as the C function that NUTS calls."""

    @abstractmethod
    def compute_log_posterior(self, model: "Model", u: np.ndarray) -> np.ndarray:
        """The unnormalized log posterior density at each row of `u`."""
