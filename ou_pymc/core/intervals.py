"""Equal-tailed intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ou_pymc.errors import InputError


def get_interval_levels(prob: float) -> list[float]:
    if not 0 < prob < 1:
        raise InputError(f"An interval's probability lies between 0 and 1, such as 0.95, not at {prob}.")
    return [(1 - prob) / 2, (1 + prob) / 2]


def summarize_draws(rows: Mapping[str, np.ndarray], prob: float) -> pd.DataFrame:
    """Mean, standard deviation, median and equal-tailed interval of each row's draws."""
    values = np.array(list(rows.values()), float)
    lower, upper, median = np.quantile(values, [*get_interval_levels(prob), 0.5], axis=1)
    columns = {"mean": values.mean(1), "sd": values.std(1), "median": median, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, list(rows))
