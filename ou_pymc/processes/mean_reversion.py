"""Derived quantities and half-life findings for every model with mean reversion."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ou_pymc.core.draws import Quantity, Scale, format_row_name
from ou_pymc.core.findings import Finding, Note
from ou_pymc.display import format_number
from ou_pymc.parameters.declaration import LN2
from ou_pymc.phylo import Dataset

ALPHA_PARAMETERIZATIONS = ("alpha", "half_life", "half_life_share", "eta")
OU_CITATION = "Ornstein-Uhlenbeck models follow Hansen 1997 and Butler and King 2004."
TRACKING_CITATION = "The optimum that moves with a predictor is that of Hansen et al. 2008, with its exact density."
MOVING_OPTIMUM_CAVEAT = "The pull is towards a line, and does not show that the predictor is its cause."
SINGLE_OPTIMUM_CAVEAT = "A single optimum shows a bounded trait, not what bounds it."


def derive_reversion_quantities(
    alpha: Quantity, sigma2: Quantity, theta: Quantity | None, height: float
) -> dict[str, Quantity]:
    """Return alpha, sigma2, their reparameterizations, and eta, phi and SNR (Cressler, Butler and King 2015)."""

    def build_quantity(source: Quantity, name: str, values: np.ndarray) -> Quantity:
        return Quantity(name, values, source.dim, source.labels, Scale.LOG, minor=True)

    half_life = replace(build_quantity(alpha, "half_life", LN2 / alpha.values), minor=False, headline=True)
    variance = build_quantity(
        alpha if alpha.dim else sigma2, "stationary_variance", (sigma2.values.T / (2 * alpha.values.T)).T
    )
    eta = build_quantity(alpha, "eta", alpha.values * height)
    quantities = [
        alpha,
        half_life,
        build_quantity(alpha, "half_life_share", half_life.values / height),
        sigma2,
        variance,
        eta,
    ]
    if theta is not None and len(theta.labels) > 1 and not variance.dim:
        phi = np.diff(np.sort(theta.values)).min(1) / np.sqrt(variance.values)
        quantities += [build_quantity(alpha, "phi", phi), build_quantity(alpha, "snr", np.sqrt(eta.values) * phi)]
    return {quantity.name: quantity for quantity in quantities}


@dataclass(frozen=True)
class LongHalfLife(Finding):
    row: str
    relative_upper_bound: float  # the 97.5% quantile, in tree heights

    kind = Note.ONE_SIDED

    @property
    def message(self) -> str:
        return (
            f"{self.row} may lie far beyond the tree's height ({format_number(self.relative_upper_bound)} times "
            "it), where OU "
            "cannot be told from Brownian motion. The data bound it only from below, and the optima and "
            "stationary variance are extrapolations. Report the bound and the expected tip values."
        )


@dataclass(frozen=True)
class ShortHalfLife(Finding):
    row: str
    short_branch_length: float  # the 5% quantile of the positive terminal branch lengths

    kind = Note.ONE_SIDED

    @property
    def message(self) -> str:
        return (
            f"{self.row} may lie below the tree's shortest splits ({format_number(self.short_branch_length)}), "
            "where OU cannot be told "
            "from independent species or tip error. The data bound it only from above, and fix the stationary "
            "variance but not alpha and sigma2 apart."
        )


def list_half_life_findings(
    quantities: Mapping[str, Quantity], data: Dataset, height: float, extrapolated: tuple[str, ...]
) -> list[Finding]:
    """`extrapolated` names the further quantities that a long half-life leaves undetermined."""
    lengths = data.tree.length[data.tree.tip_nodes[data.observed]]
    short_branch_length = float(np.quantile(lengths[lengths > 0], 0.05)) if lengths.any() else 0.0
    half_life, findings = quantities["half_life"], list[Finding]()
    for label, (row, draws) in zip(half_life.labels or [None], half_life.rows.items(), strict=True):
        lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975])
        alpha_rows = tuple(format_row_name(name, label) for name in ALPHA_PARAMETERIZATIONS)
        if upper > 5 * height and median > height:
            findings.append(
                LongHalfLife((*alpha_rows, "stationary_variance", "phi", "snr", *extrapolated), row, upper / height)
            )
        elif median < 2 * short_branch_length and lower < short_branch_length / 2:
            findings.append(ShortHalfLife((*alpha_rows, "sigma2", "snr"), row, short_branch_length))
    return findings
