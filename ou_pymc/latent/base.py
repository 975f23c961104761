"""The interfaces of latent components."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, Sample
from ou_pymc.core.settings import Settings
from ou_pymc.core.spec import ModelSpec
from ou_pymc.core.types import Evidence
from ou_pymc.likelihoods.base import Likelihood
from ou_pymc.parameters.base import ParameterSet
from ou_pymc.samplers.gibbs import Chain, ChainRun

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False)
class LatentComponent(ABC):
    """Discrete variables on the tree. Given them, the traits have the Gaussian `likelihood`."""

    likelihood: Likelihood

    @property
    def spec(self) -> ModelSpec:
        return self.likelihood.spec

    @property
    def parameters(self) -> ParameterSet:
        return self.likelihood.parameters

    @abstractmethod
    def add_to_chain(self, chain_draws: Any, draws: Draws) -> Any:
        """`chain_draws`, in the kernels' format, with this component's variables from `draws`."""

    @abstractmethod
    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        """`quantities` with the summaries of its variables."""

    @abstractmethod
    def extend_priors(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table`, the prior descriptions, with this component's rows."""

    @abstractmethod
    def define_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add its variables to the PyMC model on the context stack, given the parameters' `values`.

        Returns the inputs that the observed variable needs, by name.
        """

    @property
    def citations(self) -> list[str]:
        """Sentences for the methods of a paper."""
        return []


class GibbsComponent(LatentComponent):
    """A component with a Gibbs update. The update may also cover other components, as one block."""

    @abstractmethod
    def start_chain(self, rng: np.random.Generator, prior_only: bool = False) -> Chain:
        """A chain at a dispersed initial state."""

    @abstractmethod
    def resume_chain(self, draw: Draws, rng: np.random.Generator) -> Chain:
        """A chain at one posterior draw."""

    @abstractmethod
    def collect_sample(self, runs: list[ChainRun], stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        """The named draws and diagnostics from a run of each chain."""

    @abstractmethod
    def read_posterior(self, posterior: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        """As `collect_sample`, from the posterior that `pm.sample` returned."""

    @abstractmethod
    def compute_log_likelihoods(self, draws: Draws) -> np.ndarray:
        """For each draw, given its latent variables."""

    @abstractmethod
    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        """As `Likelihood.fill_pointwise`, with the variables on each species' own branch marginalized."""

    @abstractmethod
    def estimate_evidence(self, sample: Sample, settings: Settings) -> Evidence:
        """The log marginal likelihood, without the likelihood's `log_constant`."""
