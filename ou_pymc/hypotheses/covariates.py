"""The covariates on which latent predictors are regressed: the tips' regimes and the exact predictors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ou_pymc.core.histories import Regimes, Stochastic
from ou_pymc.errors import InputError
from ou_pymc.phylo import Dataset, Painting
from ou_pymc.phylo.factors import parse_factors
from ou_pymc.phylo.predictors import Predictors, build_predictors, get_source_columns
from ou_pymc.phylo.states import States

type CovariateSource = str | Painting | Stochastic  # a column or term, tip regimes, or a column of numbered states
type Column = tuple[str, np.ndarray]  # a label, and values by tip with NaN for a missing one

TOLERANCE = 1e-8  # for the fraction of a column's norm that earlier columns do not explain


def validate_sources(sources: Any) -> tuple[CovariateSource, ...]:
    """From one source, a sequence of them, or None."""
    sources = tuple(sources) if isinstance(sources, list | tuple) else () if sources is None else (sources,)
    if invalid := [source for source in sources if not isinstance(source, str | Painting | Stochastic)]:
        raise InputError(f"predictor_covariates takes columns, terms and Paintings, not {invalid[0]!r}.")
    return sources


def convert_regimes_to_source(data: Dataset, regimes: Regimes) -> CovariateSource:
    """Only the tips' states matter, so one painting stands for a sample."""
    column = regimes.column if isinstance(regimes, Stochastic) else regimes
    if not isinstance(column, str | int):
        return data.align(column)[0] if len(data.trees) > 1 or not isinstance(column, Painting) else column  # type: ignore[arg-type]
    if painting := data.known_history(column):
        return painting
    name = data.column(column)
    return name if data.columns.is_categorical(name) else Stochastic(name)


def list_source_columns(data: Dataset, sources: Sequence[CovariateSource]) -> list[str | int]:
    """The columns of the table that `sources` read."""
    terms = [source for source in sources if isinstance(source, str)]
    return [*get_source_columns(data, terms), *(source.column for source in sources if isinstance(source, Stochastic))]


def add_covariates(
    data: Dataset, predictors: Predictors, sources: Iterable[CovariateSource], conditioned_count: int
) -> Predictors:
    """`predictors` with its last `conditioned_count` latent factors regressed on `sources`."""
    latent_columns = find_columns(data, predictors.factors[: predictors.latent])
    columns = chain.from_iterable(iterate_source_columns(data, source, latent_columns) for source in sources)
    tip_mask = data.observed | ~np.isnan(predictors.values[: predictors.latent]).all(0)
    covariates = select_covariates(columns, tip_mask) if conditioned_count else {}
    return replace(predictors, conditioned=conditioned_count, covariates=covariates) if covariates else predictors


def iterate_source_columns(data: Dataset, source: CovariateSource, latent_columns: set[str]) -> Iterator[Column]:
    if isinstance(source, Painting):
        return iterate_painting_columns(data, source if len(data.trees) > 1 else data.align(source)[0])
    if isinstance(source, Stochastic):
        return iterate_state_columns(data.columns.get_states(data.column(source.column)))
    if source in data.table and data.columns.is_categorical(source):  # Unlike a predictor, it may have missing states.
        return iterate_state_columns(data.columns.get_states(source))
    return iterate_term_columns(data, source, latent_columns)


def iterate_state_columns(states: States) -> Iterator[Column]:
    """An indicator of each state but the first. An ambiguous species is divided by the states' frequencies."""
    weights = states.allowed * (states.allowed / states.allowed.sum(1, keepdims=True)).mean(0)
    fractions = weights / weights.sum(1, keepdims=True)
    for index, name in enumerate(states.names[1:], 1):
        yield f"{states.column}[{name}]", fractions[:, index]


def iterate_painting_columns(data: Dataset, painting: Painting) -> Iterator[Column]:
    """An indicator of each tip regime but the first."""
    regimes = painting.tip_regimes.reindex(list(data.tree.tips)).to_numpy()
    for name in np.unique(regimes)[1:]:
        yield f"regime[{name}]", 1.0 * (regimes == name)


def iterate_term_columns(data: Dataset, term: str, latent_columns: set[str]) -> Iterator[Column]:
    """The design columns of `term`, with each factor that reads one of `latent_columns` replaced by 1."""
    predictors = build_predictors(data, (term,), ())
    is_latent = np.array([bool(find_columns(data, [factor]) & latent_columns) for factor in predictors.factors], bool)
    table = predictors.table(np.where(is_latent[:, None], 1.0, predictors.values))
    for label, row, uses in zip(predictors.labels, table, predictors.uses, strict=True):
        yield f"exact part of {label}" if uses[is_latent].any() else label, row


def find_columns(data: Dataset, factors: Sequence[str]) -> set[str]:
    """The columns of the table that `factors` read."""
    return {data.column(name) for factor in factors for name in parse_factors(data, factor)[0].expression.columns}


def select_covariates(columns: Iterable[Column], tip_mask: np.ndarray) -> Mapping[str, np.ndarray]:
    """The columns that are linearly independent of a constant and of earlier ones over the tips in `tip_mask`.

    Each is centred over those tips, and a missing value is set to the mean.
    """
    selected, basis = dict[str, np.ndarray](), np.empty((0, tip_mask.sum()))
    for label, values in columns:
        centred = np.nan_to_num(values - np.nanmean(values[tip_mask]))
        residual = centred[tip_mask]
        for _ in range(2):  # The second pass removes the rounding error of the first.
            residual = residual - basis.T @ (basis @ residual)
        if (norm := np.linalg.norm(residual)) > TOLERANCE * np.linalg.norm(np.nan_to_num(values[tip_mask])):
            selected[f"{label} ({len(selected) + 1})" if label in selected else label] = centred
            basis = np.vstack([basis, residual / norm])
    return selected
