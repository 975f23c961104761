"""Protocols for the optional capabilities of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws
from ou_pymc.core.findings import AtLimit
from ou_pymc.display import Part
from ou_pymc.files import PathLike
from ou_pymc.phylo import Painting
from ou_pymc.phylo.predictors import Predictors


class RegressionLines(NamedTuple):
    """Regression lines by group of species: (draws, groups, the intercept and then each predictor's slope)."""

    predictors: Predictors
    names: tuple[str, ...]
    groups: np.ndarray  # each tip's index in `names`
    expected: np.ndarray  # the regression of the expected tip values
    optimal: np.ndarray | None  # the regression of the optimum


class Design(Protocol):
    """The linear dependence of the tips' means on the parameters, which are identified by row name."""

    @property
    def parameters(self) -> list[str]:
        """Every parameter of the model."""

    @property
    def rank(self) -> int: ...

    @property
    def undetermined(self) -> list[str]: ...

    def determines(self, combination: Mapping[str, float]) -> bool: ...


class Maximum(Protocol):
    """The maximum of a likelihood."""

    @property
    def model(self) -> Any:
        """The bound model, without any prior distributions."""

    @property
    def p(self) -> np.ndarray:
        """The kernels' parameter vector."""

    @property
    def loglik(self) -> float:
        """The log-likelihood of the trait, conditional on any predictors."""

    @property
    def joint_loglik(self) -> float:
        """The maximized objective: `loglik` plus the log-density of any modelled predictors."""

    @property
    def k(self) -> int: ...

    @property
    def draws(self) -> Draws:
        """The estimate, as one draw."""

    @property
    def member_weights(self) -> np.ndarray: ...

    @property
    def params(self) -> dict[str, Any]: ...

    @property
    def limits(self) -> list[AtLimit]: ...

    def compute_intervals(self, drop: float) -> pd.DataFrame:
        """Return the bounds at which each parameter's profile log-likelihood is `drop` below the maximum."""

    def compute_surface(self, eta: np.ndarray, phi: np.ndarray) -> np.ndarray: ...


class Sharing(Protocol):
    """The posterior of which species share an optimum, and of its number of independent origins."""

    @property
    def probability(self) -> pd.DataFrame: ...

    @property
    def counts(self) -> pd.DataFrame: ...

    @property
    def evidence(self) -> tuple[float, float]: ...

    @property
    def supported(self) -> bool: ...

    @property
    def verdict(self) -> str: ...

    def groups(self, threshold: float = ...) -> pd.DataFrame: ...

    def painting(self, threshold: float = ...) -> Painting: ...

    def parts(self) -> list[Part]: ...


class ShiftMap(Protocol):
    """The posterior of shifts in the optimum or the rate, or of jumps. Arrays index branches by child node."""

    @property
    def probability(self) -> np.ndarray: ...

    @property
    def optimum(self) -> np.ndarray: ...

    @property
    def realized(self) -> ShiftMap: ...

    @property
    def prior_count(self) -> float: ...

    @property
    def groups(self) -> list[np.ndarray]: ...

    @property
    def placements(self) -> pd.DataFrame: ...

    @property
    def counts(self) -> pd.DataFrame: ...

    @property
    def from_prior(self) -> bool: ...

    @property
    def verdict(self) -> str: ...

    def table(self, min_probability: float, prob: float) -> pd.DataFrame: ...

    def compute_group_probability(self, group: np.ndarray) -> float: ...

    def supported(self, threshold: float) -> list[int]: ...

    def painting(self, threshold: float) -> Painting: ...

    def write(self, path: PathLike) -> None: ...

    def parts(self) -> list[Part]: ...
