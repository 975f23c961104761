"""The numeric representation of a model's predictors, independent of their source columns and formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.expressions import quote_column
from ou_pymc.phylo.factors import compute_numeric_factor, compute_with_overrides

LOG_SCALE_MIN_RATIO = 30  # max / min ratio from which an untransformed predictor spans orders of magnitude
MAX_LATENT_PREDICTORS = 6


@dataclass(frozen=True, eq=False)
class Predictors:
    """A design matrix in factored form, with one slope for each of `labels`.

    A label's values are its `dummies` times the product of the factors that it `uses`, each minus its entry in
    `centres`. The last `tracked` labels shift the optimum, and are the first factors. The first `latent` factors, which
    include those, are modelled explicitly because they are tracked or have standard errors or missing values. Per-tip
    arrays use NaN for missing values.
    """

    labels: tuple[str, ...]
    dummies: np.ndarray  # (labels, tips)
    uses: np.ndarray  # bool (labels, factors)
    centres: np.ndarray  # (labels, factors)
    factors: tuple[str, ...]
    values: np.ndarray  # (factors, tips)
    se: np.ndarray
    groups: tuple[str, ...] = ()  # each tip's levels, if any predictor is categorical
    latent: int = 0
    tracked: int = 0
    added: int = 0  # number of trailing labels that encode regimes
    conditioned: int = 0  # number of trailing latent factors regressed on `covariates` (centred columns by label)
    covariates: Mapping[str, np.ndarray] = field(default_factory=dict)
    whitened: bool = False  # whether default priors and least squares use an orthonormal basis of the design

    @classmethod
    def from_values(cls, names: Sequence[str], values: np.ndarray) -> Self:
        """Build error-free direct predictors from `values` of shape (names, tips)."""
        identity = np.eye(len(names), dtype=bool)
        return cls(tuple(names), np.ones(values.shape), identity, 0.0 * identity, tuple(names), values, 0 * values)

    @classmethod
    def from_columns(cls, data: Dataset, names: Sequence[str]) -> Self:
        values = np.array([data.numeric(name) for name in names]).reshape(len(names), data.tree.num_tips)
        return cls.from_values(names, values)

    @property
    def direct(self) -> int:
        return len(self.labels) - self.tracked

    def table(self, values: np.ndarray) -> np.ndarray:
        """Return the design matrix, shape (labels, tips), for factor `values` of shape (factors, tips)."""
        design = self.dummies.copy()
        for label, factor in np.argwhere(self.uses):
            design[label] *= values[factor] - self.centres[label, factor]
        return design

    @cached_property
    def imputed_values(self) -> np.ndarray:
        """`values`, with the missing entries of each latent factor replaced by its mean."""
        values = self.values.copy()
        for row in values[: self.latent]:
            row[np.isnan(row)] = np.nanmean(row)
        return values

    def at(self, data: Dataset, levels: Mapping[str, float]) -> np.ndarray:
        """Return each label's mean over the observed species, with factors or source columns fixed at `levels`."""
        values = (
            compute_with_overrides(data, self.factors, self.imputed_values, levels) if levels else self.imputed_values
        )
        return self.table(values)[:, data.observed].mean(1)

    def as_error_free(self) -> Self:
        """Return a copy in which all predictors are direct and error-free, with missing values mean-imputed."""
        return replace(
            self, values=self.imputed_values, se=0 * self.se, latent=0, tracked=0, conditioned=0, covariates={}
        )

    def select_latent(self) -> Predictors:
        """Return only the latent factors, each as a direct predictor."""
        predictors = self.from_values(self.factors[: self.latent], self.values[: self.latent])
        predictors = replace(predictors, conditioned=self.conditioned, covariates=self.covariates)
        return replace(predictors, se=self.se[: self.latent], latent=self.latent)

    def with_groups(self, indicators: Mapping[str, np.ndarray], slopes: bool) -> Self:
        """Add an intercept for each group in `indicators` and, if `slopes`, its interaction with each label."""
        rows = [(name, group_values, np.zeros(len(self.factors), bool)) for name, group_values in indicators.items()]
        for label, dummies, uses in zip(self.labels, self.dummies, self.uses, strict=True) if slopes else ():
            rows += [(f"{name}:{label}", group_values * dummies, uses) for name, group_values in indicators.items()]
        labels, dummies, uses = zip(*rows, strict=True)
        centres = np.tile(np.nanmean(self.values, axis=1), (len(rows), 1))
        new_rows = {"dummies": dummies, "uses": uses, "centres": centres}
        arrays = {name: np.vstack([getattr(self, name), *group_values]) for name, group_values in new_rows.items()}
        return replace(self, labels=(*self.labels, *labels), added=len(rows), **arrays)  # type: ignore[arg-type]


@lru_cache(maxsize=8)
def build_predictors(data: Dataset, direct: tuple[str, ...], tracks: tuple[str, ...]) -> Predictors:
    """Build the predictors from the column names and formula terms in `direct` and `tracks`."""
    names = [*direct, *tracks]
    if data.records is None and all(map(data.columns.is_numeric, names)):
        predictors = Predictors.from_columns(data, names)
        predictors = replace(
            predictors, se=np.array([data.get_errors(name) for name in names]).reshape(predictors.values.shape)
        )
        source_columns, untransformed_names = [{data.column(name)} for name in names], names
    else:
        predictors, source_columns, untransformed_names = _build_from_formulas(data, direct, tracks)
    for name in untransformed_names if any(dataset.log for dataset in data.each) else ():
        _require_explicit_scale(data, name)
    if duplicates := [name for name in predictors.labels if predictors.labels.count(name) > 1]:
        raise InputError(
            f"{duplicates[0]} is both tracked and direct, which the data could not tell apart. Choose one."
        )
    tracked = np.nonzero(predictors.uses[len(predictors.labels) - len(tracks) :])[1]
    uncertain = np.flatnonzero((np.isnan(predictors.values) | (predictors.se > 0))[:, data.observed].any(1))
    latent = list(dict.fromkeys([*tracked, *uncertain]))
    _require_linear(predictors, latent, source_columns)
    order = latent + [factor for factor in range(len(predictors.factors)) if factor not in latent]
    reordered_fields: dict[str, Any] = {
        "values": predictors.values[order],
        "se": predictors.se[order],
        "factors": tuple(predictors.factors[i] for i in order),
    }
    return replace(
        predictors, uses=predictors.uses[:, order], latent=len(latent), tracked=len(tracks), **reordered_fields
    )


def get_source_columns(data: Dataset, term_texts: Sequence[str]) -> list[str]:
    """Return the columns that `term_texts` read. With replicates this includes the trait, which selects the rows."""
    trait = [data.trait] if term_texts and data.records is not None else []
    if all(map(data.columns.is_numeric, term_texts)):
        return [*term_texts, *trait]
    from ou_pymc.phylo.formulas import parse_terms

    factors = [factor for text in term_texts for term in parse_terms(data, text) for factor in term]
    return [*(name for factor in factors for name in factor.expression.columns), *trait]


def _build_from_formulas(
    data: Dataset, direct: Sequence[str], tracks: Sequence[str]
) -> tuple[Predictors, list[set[str]], list[str]]:
    """Return the predictors, each factor's source columns, and the names of the factors that are plain columns."""
    from ou_pymc.phylo import formulas  # Lazy import: plain columns do not need formulaic.

    terms = list(dict.fromkeys(term for text in direct for term in formulas.parse_terms(data, text)))
    labels, dummies, uses, groups = formulas.build_design(data, terms)
    for text in tracks:
        (term, *other_terms), ones = formulas.parse_terms(data, text), np.ones(data.tree.num_tips)
        if other_terms or len(term) > 1 or term[0].is_categorical:
            raise InputError(
                f"An optimum tracks one number that evolves, which {text} is not. For slopes that differ among "
                "groups, make those the regimes, with vary=['beta']."
            )
        labels, dummies, uses = [*labels, text], np.vstack([dummies, ones]), [*uses, list(term)]
    factors = list(dict.fromkeys(factor for label_factors in uses for factor in label_factors))
    values_and_errors = np.array([compute_numeric_factor(data, factor) for factor in factors]).reshape(
        len(factors), 2, dummies.shape[1]
    )
    usage_mask, names = (
        np.array([[f in label_factors for f in factors] for label_factors in uses], bool),
        tuple(f.name for f in factors),
    )
    predictors = Predictors(
        tuple(labels),
        dummies,
        usage_mask,
        0.0 * usage_mask,
        names,
        values_and_errors[:, 0],
        values_and_errors[:, 1],
        tuple(groups),
    )
    source_columns = [set(map(data.column, factor.expression.columns)) for factor in factors]
    return predictors, source_columns, [factor.name for factor in factors if factor.expression.column == factor.name]


def suggest_log_term(data: Dataset, text: str) -> str:
    """Return `log(text)` if `text` is a positive column that spans orders of magnitude, and otherwise `text`."""
    if not data.columns.is_numeric(text):
        return text
    values = data.numeric(text)[data.observed]
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    return f"log({quote_column(text)})" if minimum > 0 and maximum >= LOG_SCALE_MIN_RATIO * minimum else text


def _require_explicit_scale(data: Dataset, name: str) -> None:
    if (log_term := suggest_log_term(data, name)) != name:
        raise InputError(
            f"{data.trait} is logged but the predictor {name} is not, and its largest value is over "
            f"{LOG_SCALE_MIN_RATIO} times its smallest. For an allometry give it as '{log_term}'. "
            f"To keep it raw, give 'I{log_term.removeprefix('log')}'."
        )


def _require_linear(predictors: Predictors, latent: list[int], source_columns: list[set[str]]) -> None:
    """Raise unless the trait is linear in the `latent` factors and their errors are independent."""
    if len(latent) > MAX_LATENT_PREDICTORS:
        raise InputError(
            f"At most {MAX_LATENT_PREDICTORS} predictors can be tracked or have errors or gaps, not {len(latent)}."
        )
    for i in latent:
        if np.unique(predictors.values[i][~np.isnan(predictors.values[i])]).size < 2:
            raise InputError(f"The predictor {predictors.factors[i]} has no two different values. Leave it out.")
        coupled_factors = [
            j
            for j in latent
            if source_columns[i] & source_columns[j] or (predictors.uses[:, i] & predictors.uses[:, j]).any()
        ]
        if len(coupled_factors) > 1:
            raise InputError(
                f"{format_list([predictors.factors[j] for j in coupled_factors])} are tracked or have errors or gaps, "
                "and so cannot be multiplied together or come from one column. "
                "Keep one, or give values that are exact and complete."
            )
