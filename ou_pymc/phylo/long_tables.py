"""Detection of a long table, whose rows for one species are different traits and not replicates."""

import re

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from ou_pymc.display import format_list
from ou_pymc.errors import InputError

# Tokens of a column name. Values alone cannot distinguish traits of similar size from a strong dimorphism.
TRAIT_TOKENS = {"trait", "character"}
KEY_TOKENS = {"variable", "var", "name", "key", "measure", "measurement", "parameter", "metric", "attribute", "unit"}
IGNORED_TOKENS = {"name", "id", "type", "code", "label", "std", "orig", "verbatim"}
REPLICATE_LABEL = re.compile(
    r"\b(sex|gender|individual|ind|specimen|sample|replicate|rep|site|locality|location|population|pop|plot|"
    r"stage|age|caste|morph|season|year|treatment|observer|source|study|subspecies)(e?s)?\b"
)
MAX_P_VALUE = 1e-3
# Under any other name, a key must have levels this far apart, each in at least MIN_SPECIES species.
MIN_FOLD_DIFFERENCE = 5
MIN_VARIANCE_FRACTION = 0.8
MIN_SPECIES = 5


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _has_only_keywords(name: str, keywords: set[str]) -> bool:
    tokens = {token.removesuffix("s") for token in _tokenize_name(name)}
    return bool(tokens & keywords) and tokens <= keywords | IGNORED_TOKENS


def find_key_candidates(records: pd.DataFrame) -> list[str]:
    """The columns that could name each row's trait: text that is no replicate label, or a numeric trait ID."""
    return [
        name
        for name, dtype in records.dtypes.items()
        if not REPLICATE_LABEL.search(" ".join(tokens := _tokenize_name(name)))
        and (not pd.api.types.is_numeric_dtype(dtype) or tokens in (["trait", "id"], ["trait", "code"]))
    ]


def require_single_trait(trait: str, values: pd.Series, key: pd.Series) -> None:
    """Raises if the column `key` divides `values` into different traits. Both have a row for each record."""
    rows = pd.DataFrame({"species": values.index, "value": values.to_numpy(), "level": key.to_numpy(object)}).dropna()
    if (rows.groupby("species")["level"].nunique() > 1).any() and _is_trait_key(str(key.name), rows):
        levels = rows.level.unique().tolist()
        raise InputError(
            f"The column {key.name} divides {trait} into what seem to be different traits "
            f"({format_list(levels)}), which "
            f"replicates=True would average. Keep the rows of one, as in table[table[{key.name!r}] == {levels[0]!r}], "
            f"or give each its own column. If the rows are replicates of one trait, remove the column {key.name}."
        )


def _is_trait_key(name: str, rows: pd.DataFrame) -> bool:
    if _has_only_keywords(name, TRAIT_TOKENS):
        return True
    is_key_name, is_positive = _has_only_keywords(name, KEY_TOKENS), (rows.value > 0).all()
    rows = rows[rows.groupby("level").species.transform("nunique") >= (2 if is_key_name else MIN_SPECIES)]
    values = np.log(rows.value) if is_positive else rows.value
    # An F test of the levels on the deviations from the species' means.
    deviations = values - values.groupby(rows.species).transform("mean")
    effects = deviations.groupby(rows.level).transform("mean")
    explained, residual = np.sum(effects**2), np.sum((deviations - effects) ** 2)
    level_df = rows.level.nunique() - 1
    residual_df = len(rows) - rows.species.nunique() - level_df
    if min(level_df, residual_df) < 1 or explained == 0:
        return False
    if residual > 0 and fdtrc(level_df, residual_df, explained / level_df / (residual / residual_df)) > MAX_P_VALUE:
        return False
    is_far_apart = is_positive and np.ptp(effects) > np.log(MIN_FOLD_DIFFERENCE)
    return bool(is_key_name or is_far_apart or explained > MIN_VARIANCE_FRACTION * np.var(values) * len(values))
