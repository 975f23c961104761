"""The design matrix of the tips' means, and the identifiability of the optima, root state and slopes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ou_pymc.kernels.binary_tree import LEAF, REGIME
from ou_pymc.kernels.methods import PREDICTORS
from ou_pymc.kernels.scalar.least_squares import fill_design_matrix
from ou_pymc.parameters.whitening import compute_whitening_matrix

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MEAN_ROLES = ("theta", "beta", "x0")
# A singular value below this fraction of the largest is attributed to rounding in the tips' depths.
RANK_TOLERANCE = 1e-3


class Design(NamedTuple):
    """The null space of the design matrix of the free optima, root state and slopes."""

    names: list[str]
    slots: np.ndarray
    null_space: np.ndarray  # orthonormal rows, in terms of the standardized columns
    norms: np.ndarray
    parameters: list[str]

    @classmethod
    def from_model(cls, model: "Model") -> Design:
        """Evaluate at alpha T = 1 with unit-norm columns, so that the result is independent of units."""
        names, slots = list_mean_parameters(model)
        layout = model.univariate_parameters.layout
        member_count = len(model.histories.members)
        reference_values = {"alpha": 1 / model.histories.height, "sigma2": 1.0}
        p = layout.to_vectors(
            {name: np.full((1, len(entry.indices)), reference_values.get(name, 0.0)) for name, entry in layout.items()}
        )[0]
        slot_columns = np.full(p.size, len(slots))
        slot_columns[slots] = np.arange(len(slots))
        members = range(0, member_count, max(member_count // 20, 1))
        regime_count = len(model.histories.regimes)
        predictor_values = model.parameters.tips[PREDICTORS:]
        likelihood_data = model.likelihood.scalar_likelihood_data
        process_vector = p[
            : model.univariate_parameters.get_indices("beta").start
            + len(predictor_values) * model.univariate_parameters.has_linear_means
        ]
        regime_columns = np.full(process_vector.size, regime_count)
        regime_columns[model.univariate_parameters.get_indices("theta")] = np.arange(regime_count)
        weights = np.empty((len(members), model.data.n, len(slots) + 1))
        regime_weights = np.empty((model.data.n, regime_count + 1))
        for member_weights, member in zip(weights, members, strict=True):
            fill_design_matrix(likelihood_data, process_vector, member, slot_columns, member_weights)
            if model.hypothesis.slopes_by_regime:
                fill_design_matrix(likelihood_data, process_vector, member, regime_columns, regime_weights)
                # A free root has its regime's slopes.
                regime_weights[:, model.histories.root_regime] += regime_weights[:, -1]
            for i, slot in enumerate(layout["beta"].first_indices if "beta" in layout else ()):
                predictor, regime = predictor_values[i % len(predictor_values)], layout["beta"].get_regime(i)
                member_weights[:, slot_columns[slot]] = (predictor - predictor.mean()) * (
                    1 if regime is None else regime_weights[:, regime]
                )
        design_matrix = weights[..., :-1].reshape(-1, len(slots)) if len(slots) else np.empty((0, 0))
        whitening = np.eye(len(slots))
        for indices in (
            slot_columns[layout["beta"].first_indices].reshape(-1, len(predictor_values)) if "beta" in layout else ()
        ):
            if (is_free := indices < len(slots)).sum() > 1:
                whitening[np.ix_(indices[is_free], indices[is_free])] = compute_whitening_matrix(
                    predictor_values[is_free]
                )
        norms = _compute_norms(design_matrix)
        null_space = _compute_null_space(design_matrix, whitening, norms)
        return cls(
            names,
            slots,
            null_space,
            norms,
            [row for entry in layout.values() if not entry.spec.optional for row in entry.rows],
        )

    @property
    def rank(self) -> int:
        return len(self.names) - len(self.null_space)

    def determines(self, combination: Mapping[str, float]) -> bool:
        """Return whether the tips' means identify the linear `combination` of parameters."""
        vector = np.array([combination.get(name, 0.0) for name in self.names]) / self.norms
        return bool(np.linalg.norm(self.null_space @ vector) <= 10 * RANK_TOLERANCE * np.linalg.norm(vector))

    @property
    def undetermined(self) -> list[str]:
        return [name for name in self.names if not self.determines({name: 1})]

    @property
    def spanning_slots(self) -> np.ndarray:
        """The slots of `rank` columns that span the column space. The root state is dropped first."""
        null_space, is_retained = self.null_space, np.ones(len(self.slots), bool)
        while len(null_space):
            loading = np.linalg.norm(null_space, axis=0)
            column = np.flatnonzero(loading > 0.2 * loading.max())[-1]
            pivot = np.abs(null_space[:, column]).argmax()
            null_space = np.delete(
                null_space - np.outer(null_space[:, column] / null_space[pivot, column], null_space[pivot]), pivot, 0
            )
            is_retained[column] = False
        return self.slots[is_retained]


def _compute_norms(matrix: np.ndarray) -> np.ndarray:
    """Return the column norms, with 1 for a column of zeros."""
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms > 0, norms, 1.0)


def _compute_null_space(matrix: np.ndarray, whitening: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span the null space of `matrix / norms`.

    `RANK_TOLERANCE` applies after `whitening`, so that it does not drop predictors that are only highly correlated.
    """
    whitened = matrix @ whitening
    whitened_norms = _compute_norms(whitened)
    whitened /= whitened_norms
    squares, axes = np.linalg.eigh(whitened.T @ whitened)
    null_space = axes.T[squares <= RANK_TOLERANCE**2 * squares.max(initial=0)]
    if len(null_space) and (is_whitened := (whitening != np.eye(len(whitening))).any(0)).any():
        rotation = np.linalg.svd(null_space[:, is_whitened])[0]
        null_space = rotation.T @ null_space
        is_rounding = np.linalg.norm(null_space[:, is_whitened], axis=1) <= 10 * RANK_TOLERANCE
        null_space[np.ix_(is_rounding, is_whitened)] = 0.0  # The inverse transformation would amplify it.
        null_space = np.linalg.qr(whitening @ (null_space / whitened_norms).T * norms[:, None])[0].T
    return null_space


def list_mean_parameters(model: "Model") -> tuple[list[str], np.ndarray]:
    """The rows and slots of the optima, slopes and root state that are not fixed."""
    fixed = model.univariate_parameters.fixed
    pairs = [
        (row, slot)
        for role in MEAN_ROLES
        for name, entry in model.univariate_parameters.layout.items()
        if entry.spec.role == role
        for i, (row, slot) in enumerate(zip(entry.rows, entry.first_indices, strict=True))
        if (name, i) not in fixed
    ]
    return [row for row, _ in pairs], np.array([slot for _, slot in pairs], np.int64)


def list_unobserved_regimes(model: "Model") -> list[str]:
    """Return the regimes that contain no observed species on any painting."""
    links, regimes = model.likelihood.likelihood_data.forest.links, model.histories.regimes
    tip_regimes = np.take_along_axis(links[:, REGIME], links[:, LEAF, : model.data.n], 1)
    tip_counts = np.bincount(tip_regimes.ravel(), minlength=len(regimes))
    return [regime for regime, tip_count in zip(regimes, tip_counts, strict=True) if not tip_count]
