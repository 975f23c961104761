"""Posterior contrasts between two regimes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import format_row_name, list_product_labels
from ou_pymc.core.findings import Note
from ou_pymc.core.intervals import summarize_draws
from ou_pymc.display import format_list, format_number
from ou_pymc.errors import InputError
from ou_pymc.inference.estimate import join_notes
from ou_pymc.phylo.names import find_name_indices

if TYPE_CHECKING:
    from ou_pymc.inference.fit import Fit

LEVEL_QUANTITIES = "theta", "expected_tip"


def compute_contrast(fit: "Fit", a: Any, b: Any, prob: float, at: Mapping[str, float] | None) -> pd.DataFrame:
    regimes, design = fit.model.histories.regimes, fit.model.summary.design
    varying = [quantity for quantity in fit.quantities.values() if "regime" in quantity.axes and not quantity.minor]
    if len(regimes) < 2 or not varying:
        raise InputError(f"{fit.label} has no regimes to contrast. Fit a hypothesis with regimes.")
    first_index, second_index = find_name_indices([a, b], regimes, "regime")
    a, b, row_pairs = regimes[first_index], regimes[second_index], {}
    level_rows = {row for name in LEVEL_QUANTITIES if name in fit.quantities for row in fit.quantities[name].rows}
    for quantity in varying:
        for label in list_product_labels({dim: labels for dim, labels in quantity.axes.items() if dim != "regime"}) or [
            None
        ]:
            regime_labels = (regime if label is None else f"{regime}, {label}" for regime in (a, b))
            row_pairs[format_row_name(quantity.name, label)] = [
                format_row_name(quantity.name, regime_label) for regime_label in regime_labels
            ]
    differences, title = (
        {name: fit.rows[first_row] - fit.rows[second_row] for name, (first_row, second_row) in row_pairs.items()},
        f"{a} - {b}",
    )
    if at or fit.model.summary.properties.has_varying_slopes:
        if (lines := fit.model.summary.compute_lines(fit.draws)) is None:
            raise InputError(f"{fit.label} has no predictors, so the regimes differ alike everywhere. Leave out at.")
        point = lines.predictors.at(fit.data, at or {})
        for name, coefficients in (("theta", lines.optimal), ("expected_tip", lines.expected)):
            if name in differences and coefficients is not None:
                differences[name] = (coefficients[:, first_index] - coefficients[:, second_index]) @ np.append(1, point)
        predictor_values = at or dict(zip(lines.predictors.labels, point, strict=True))
        title += f" at {format_list([f'{name} = {format_number(value)}' for name, value in predictor_values.items()])}"
    table = summarize_draws(differences, prob).rename_axis(title)
    table["probability"] = [np.mean(values > 0) for values in differences.values()]
    is_identifiable = design and design.determines({format_row_name("theta", a): 1, format_row_name("theta", b): -1})
    table["note"] = [
        join_notes(
            note
            for note in fit.all_notes(*pair)
            if not (is_identifiable and note is Note.UNIDENTIFIABLE and pair[0] in level_rows)
        )
        for pair in row_pairs.values()
    ]
    if (covariance := fit.model.summary.compute_scatter(fit.draws)) is not None:
        for name in (name for name in (fit.model.summary.optimum_name, "expected_tip") if name in fit.quantities):
            trait_rows = [format_row_name(name, trait) for trait in fit.data.traits]
            trait_differences = np.column_stack([differences[row] for row in trait_rows])
            table.loc[format_row_name(name, "jointly")] = _summarize_joint_contrast(
                trait_differences, covariance, prob
            ) | {"note": join_notes(dict.fromkeys(table.note[trait_rows]))}
    return table


def _summarize_joint_contrast(differences: np.ndarray, covariance: np.ndarray, prob: float) -> dict[Any, float]:
    """Summarize the Mahalanobis norm of `differences` (draws, traits) under the tip `covariance`.

    `probability` is the mass of the largest credible ellipsoid that excludes zero.
    """
    distance = np.sqrt(np.sum(differences * np.linalg.solve(covariance, differences[..., None])[..., 0], axis=1))
    standardized = differences / np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    centred = np.vstack([np.zeros(differences.shape[1]), standardized]) - standardized.mean(0)
    squared_distances = np.sum(centred * np.linalg.solve(np.cov(standardized.T), centred.T).T, axis=1)
    return summarize_draws({"": distance}, prob).iloc[0].to_dict() | {
        "probability": np.mean(squared_distances[1:] < squared_distances[0])
    }
