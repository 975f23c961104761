"""Derived quantities of the multivariate parameter matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from ou_pymc.core.draws import Quantity, Scale, list_pair_labels
from ou_pymc.core.findings import Finding
from ou_pymc.kernels.traits.multivariate_data import ParameterMatrices
from ou_pymc.parameters.declaration import LN2

MAX_EXAMINED_PAIRS = 15  # pairs of traits
MIN_VALUES_PER_PARAMETER = 5

type Axes = Mapping[str, Sequence[str]]


def _build_entry(name: str, values: np.ndarray, axes: Axes, **options: Any) -> dict[str, Quantity]:
    return {name: Quantity.from_axes(name, values, axes, **options)}


def build_trait_axis(traits: Sequence[str]) -> dict[str, Sequence[str]]:
    return {"trait": traits} if len(traits) > 1 else {}


def compute_stationary_covariance(alpha: np.ndarray, sigma2: np.ndarray) -> np.ndarray:
    """Solve the Lyapunov equation alpha V + V alpha' = sigma2 for V."""
    eigenvalues = np.diagonal(alpha, axis1=-2, axis2=-1)
    if np.count_nonzero(alpha) == np.count_nonzero(eigenvalues):
        return sigma2 / (eigenvalues[..., None] + eigenvalues[..., None, :])
    return np.vectorize(scipy.linalg.solve_continuous_lyapunov, signature="(d,d),(d,d)->(d,d)")(alpha, sigma2)


def _derive_covariance_quantities(
    name: str, prefix: str, matrices: np.ndarray, traits: Sequence[str], regimes: Sequence[str], is_parameter: bool
) -> dict[str, Quantity]:
    """Return the variances and any correlations of `matrices`, (draws, 1 or regimes, traits, traits)."""
    regime_axis = {"regime": regimes} if matrices.shape[1] > 1 else {}
    variances = np.diagonal(matrices, axis1=2, axis2=3)
    quantities = _build_entry(
        name,
        variances,
        regime_axis | build_trait_axis(traits),
        scale=Scale.LOG,
        parameter=is_parameter,
        minor=not is_parameter,
        headline=not prefix,
    )
    first, second = np.triu_indices(len(traits), 1)
    if (covariances := matrices[..., first, second]).any():
        values = covariances / np.sqrt(variances[..., first] * variances[..., second])
        is_minor = first.size > MAX_EXAMINED_PAIRS
        axes, is_headline = regime_axis | {"pair": list_pair_labels(traits)}, not (prefix or is_minor)
        quantities |= _build_entry(
            f"{prefix}correlation", values, axes, parameter=not prefix, minor=not is_headline, headline=is_headline
        )
    return quantities


def _derive_alpha_quantities(
    alpha: np.ndarray, traits: Sequence[str], regimes: Sequence[str], height: float
) -> dict[str, Quantity]:
    """For a non-diagonal `alpha`, the half-lives follow from its eigenvalues' real parts, in decreasing order."""
    axes: dict[str, Sequence[str]] = {"regime": regimes} if alpha.shape[1] > 1 else {}
    eigenvalues = np.diagonal(alpha, axis1=2, axis2=3)
    if np.count_nonzero(alpha) == np.count_nonzero(eigenvalues):
        axes |= build_trait_axis(traits) if alpha.shape[2] > 1 else {}
        quantities = _build_entry("alpha", eigenvalues, axes, scale=Scale.LOG, parameter=True)
    else:
        quantities = _build_entry(
            "alpha", alpha, axes | {"trait": traits, "by": traits}, parameter=True, minor=len(traits) > 3
        )
        eigenvalues = np.sort(np.linalg.eigvals(alpha).real)
        axes |= {"axis": [f"axis {i + 1}" for i in range(len(traits))]}
    quantities |= _build_entry("half_life", LN2 / eigenvalues, axes, scale=Scale.LOG, headline=True)
    quantities |= _build_entry("half_life_share", LN2 / eigenvalues / height, axes, scale=Scale.LOG, minor=True)
    return quantities | _build_entry("eta", eigenvalues * height, axes, scale=Scale.LOG, minor=True)


def derive_process_quantities(
    matrices: ParameterMatrices, traits: Sequence[str], regimes: Sequence[str], height: float, has_mean_reversion: bool
) -> dict[str, Quantity]:
    quantities = _derive_alpha_quantities(matrices.alpha, traits, regimes, height) if has_mean_reversion else {}
    quantities |= _derive_covariance_quantities("sigma2", "", matrices.sigma2, traits, regimes, True)
    if has_mean_reversion:
        quantities |= _derive_covariance_quantities(
            "stationary_variance",
            "stationary_",
            compute_stationary_covariance(matrices.alpha, matrices.sigma2),
            traits,
            regimes,
            False,
        )
    if matrices.noise.any():
        quantities |= _derive_covariance_quantities("noise", "noise_", matrices.noise[:, None], traits, regimes, True)
    return quantities


@dataclass(frozen=True)
class TooManyParameters(Finding):
    parameters: int
    values: int
    species: int

    @property
    def message(self) -> str:
        return (
            f"This is more than these data can bear: {self.parameters} parameters for {self.values:,} values in "
            f"{self.species:,} species, where each should have {MIN_VALUES_PER_PARAMETER} or more. Much of the "
            "result is then the prior or chance. Use fewer traits or regimes, or a simpler pull."
        )
