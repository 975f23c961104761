"""The log-likelihood and simulations of a multivariate model at user-specified parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import compute_log_likelihood, simulate_traits
from ou_pymc.kernels.traits.multivariate_data import MultivariateData, compute_default_offsets, view_matrices
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, compute_conditional_log_likelihoods
from ou_pymc.layout import collect_regimes
from ou_pymc.likelihoods.multivariate import build_multivariate_data
from ou_pymc.parameters.declaration import LN2
from ou_pymc.parameters.event_scales import UNIVARIATE_EVENT_SCALES
from ou_pymc.phylo.names import find_name_indices

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


@dataclass(frozen=True, eq=False)
class MultivariateEvaluator:
    model: "Model"
    likelihood_data: MultivariateData
    draw: MultivariateDraws

    @classmethod
    def from_params(cls, model: "Model", params: Mapping[str, Any]) -> Self:
        params = dict(params)
        layout = model.multivariate_parameters.first.layout
        traits = model.data.traits
        regimes = model.histories.regimes
        if "half_life" in params and "alpha" not in params and "alpha" in layout:
            half_life = params.pop("half_life")
            params["alpha"] = _map_values(half_life, lambda value: LN2 / _parse_vector("half_life", value, traits))
        required_names = [
            name for name in layout if name not in UNIVARIATE_EVENT_SCALES and not layout[name].spec.optional
        ]
        if mismatched_names := sorted(params.keys() ^ set(required_names)):
            reason = "has no parameter" if mismatched_names[0] in params else "needs a value for"
            raise InputError(f"{model.label} {reason} {mismatched_names[0]}. Give {format_list(required_names, 9)}.")
        ignored_regimes = set(collect_regimes(model.histories.paintings)) - set(regimes)

        def read_parameter(name: str, parse_value: Any) -> np.ndarray:
            value = params.get(name, model.process.constants.get(name, 0))
            labels = name in layout and layout[name].labels
            return np.array(
                [
                    parse_value(name, item, traits)
                    for item in _split_by_label(name, value, labels or (), traits, ignored_regimes)
                ]
            )

        alpha, sigma2, noise = (read_parameter(name, _parse_matrix) for name in ("alpha", "sigma2", "noise"))
        for name, matrices in (("sigma2", sigma2), ("noise", noise)):
            scaled_eigenvalues = np.linalg.eigvalsh(
                matrices / np.sqrt(np.einsum("sii,sjj->sij", matrices, matrices) ** 2 + 1e-300) ** 0.5
            )
            if not np.allclose(matrices, matrices.mT, 1e-8, 0) or scaled_eigenvalues.min() < -1e-10:
                raise InputError(f"{name} must be a covariance matrix: symmetric, and with no negative eigenvalue.")
        if (real_parts := np.linalg.eigvals(alpha).real).min() < 0 or (
            model.root == "stationary" and not real_parts.all()
        ):
            raise InputError(
                "The real parts of alpha's eigenvalues must be above zero, or nothing pulls the traits back."
            )
        if np.array_equal(alpha, alpha[:, :1, :1] * np.eye(len(traits))):
            alpha = alpha[:, :1, :1]
        offsets, vector_size = compute_default_offsets(
            len(traits), len(regimes), alpha.shape[1], len(alpha), len(sigma2), len(model.terms.labels)
        )
        theta = (
            read_parameter("trend", _parse_vector) * layout["trend"].spec.unit
            if "trend" in layout
            else read_parameter("theta", _parse_vector)
        )
        p = np.zeros(vector_size)
        values = (
            alpha,
            sigma2,
            noise[0],
            theta,
            read_parameter("x0", _parse_vector),
            read_parameter("beta", _parse_vector),
        )
        for view, value in zip(view_matrices(offsets, len(regimes), model.parameters.tips, p), values, strict=False):
            view[:] = value
        return cls(
            model,
            build_multivariate_data(
                model.parameters.kernel_process,
                model.likelihood.likelihood_data.forest,
                model.likelihood.likelihood_data.tips,
                offsets,
            ),
            MultivariateDraws.from_parameters(p[None], np.zeros(1, int)),
        )

    def add_shifts(self, nodes: np.ndarray, sizes: Sequence[Any]) -> Self:
        """Return a copy with inherited shifts of `sizes` in the optimum, on the branches above `nodes`."""
        tree, traits, target_nodes = self.model.data.tree, self.model.data.traits, np.append(0, nodes)[:, None]
        changes = np.reshape([_parse_vector("a shift", size, traits) for size in sizes], (-1, len(traits)))
        root = view_matrices(self.likelihood_data.offsets, 1, self.likelihood_data.tips, self.draw.p[0]).theta
        optima = root + ((nodes <= target_nodes) & (target_nodes < tree.clade_end[nodes])) @ changes
        optimum_indices = np.arange(1, nodes.size + 1)[None]
        return replace(
            self,
            draw=self.draw._replace(
                nodes=self.model.likelihood.map_to_binary_tree(nodes[None]),
                optimum_indices=optimum_indices,
                optima=optima[None],
            ),
        )

    def compute_log_likelihood(self) -> float:
        if self.draw.optima.size:
            return float(compute_conditional_log_likelihoods(self.likelihood_data, self.draw)[0])
        return float(compute_log_likelihood(self.likelihood_data, self.draw.p[0], np.empty(0)))

    def simulate(self, dataset_count: int, rng: np.random.Generator) -> np.ndarray:
        draws = MultivariateDraws(*(array.repeat(dataset_count, 0) for array in self.draw))
        draws = draws._replace(members=rng.integers(self.likelihood_data.forest.sizes.size, size=dataset_count))
        return self.model.likelihood.match_data_layout(simulate_traits(self.likelihood_data, draws, rng))


def _map_values(value: Any, function: Any) -> Any:
    return {key: function(item) for key, item in value.items()} if isinstance(value, Mapping) else function(value)


def _split_by_label(
    name: str, value: Any, labels: Sequence[str], traits: Sequence[str], ignored_regimes: set[str]
) -> list[Any]:
    """Return one value for each of `labels`, which are regimes or predictors."""
    if isinstance(value, pd.DataFrame) and labels and name in ("theta", "beta"):
        value = dict(value.iterrows())
    if not isinstance(value, Mapping) or set(value) == set(traits) != set(labels):
        is_sequence = (
            len(labels) > 1 and np.ndim(value) == (2 if name in ("theta", "beta") else 3) and len(value) == len(labels)
        )
        return list(value) if is_sequence else [value] * (len(labels) or 1)
    if len(value) == 1 and len(labels) <= 1:
        return list(value.values())
    if not labels:
        raise InputError(f"This hypothesis has one {name} for all regimes. Give one, or use vary=.")
    value = {key: item for key, item in value.items() if key not in ignored_regimes}
    values_by_index = dict(
        zip(
            find_name_indices(value, labels, "predictor" if name == "beta" else "regime").tolist(),
            value.values(),
            strict=True,
        )
    )
    if missing_labels := [label for i, label in enumerate(labels) if i not in values_by_index]:
        raise InputError(f"Give {name} a value for {format_list(missing_labels)}.")
    return [values_by_index[i] for i in range(len(labels))]


def _parse_array(
    name: str, value: Any, traits: Sequence[str], shapes: Sequence[tuple[int, ...]], description: str
) -> np.ndarray:
    try:
        if isinstance(value, pd.DataFrame):
            value = value.loc[list(traits), list(traits)]
        elif isinstance(value, Mapping | pd.Series):
            value = [value[trait] for trait in traits]
        values = np.asarray(value, float)
    except KeyError, ValueError, TypeError:
        values = np.array(np.nan)
    if values.shape not in shapes or not np.isfinite(values).all():
        raise InputError(f"Give {name} as {description}, finite, for {format_list(traits)} in that order.")
    return values


def _parse_vector(name: str, value: Any, traits: Sequence[str]) -> np.ndarray:
    d = len(traits)
    return _parse_array(name, value, traits, [(), (d,), (1, d)], f"{d} numbers").ravel() * np.ones(d)


def _parse_matrix(name: str, value: Any, traits: Sequence[str]) -> np.ndarray:
    d = len(traits)
    values = _parse_array(
        name, value, traits, [(), (d,), (d, d)], f"a matrix of {d} by {d}, its diagonal or one number"
    )
    return values if values.ndim == 2 else values * np.eye(d)
