"""A single-trait view of a fit, for univariate plots."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import count_draws, format_row_name
from ou_pymc.inference.estimate import Estimate
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.names import find_name_index

type TraitName = str | None


def reconstruct_ancestors(fit: Estimate) -> pd.DataFrame:
    """Return ancestral states with 95% intervals. The single draw of an ML fit on one history is not repeated."""
    is_single_draw = count_draws(fit.draws) == fit.member_weights.size == 1
    return fit.model.reconstruct_ancestors((lambda draw_count: fit.draws) if is_single_draw else fit.thinned, 0.95)


@dataclass(frozen=True, eq=False)
class TraitView:
    """The data and results of `fit` for `trait`, by default the first trait."""

    fit: Estimate
    trait: TraitName = None

    @cached_property
    def trait_index(self) -> int:
        return 0 if self.trait is None else find_name_index(self.trait, self.fit.data.traits, "trait")

    @property
    def is_multivariate(self) -> bool:
        return len(self.fit.data.traits) > 1

    @property
    def data(self) -> Dataset:
        return self.fit.data.each[self.trait_index]

    @property
    def shifts(self) -> Any:
        return (
            self.fit.shift_search.each[self.trait_index]
            if self.is_multivariate and self.fit.shift_search
            else self.fit.shift_search
        )

    def get_row_names(self, quantity: str) -> list[str]:
        return list(self.fit.quantities[quantity].rows)[self.trait_index :: len(self.fit.data.traits)]

    def format_name(self, name: str) -> str:
        return format_row_name(name, self.data.trait if self.is_multivariate else None)

    def remove_predictor_effects(self) -> tuple[np.ndarray, str]:
        """Return the tip values minus predictor effects (the scale of optima and ancestors), and an axis label."""
        data = self.data
        offsets = self.fit.model.summary.compute_offsets(self.fit.draws).reshape(self.data.values.size, -1)[
            :, self.trait_index
        ]
        return data.values - offsets, f"{data.label}, less the predictors' effect" if offsets.any() else data.label

    def select_trait(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return this trait's rows of a table of ancestral states or predictions."""
        return table.xs(self.data.trait, level="trait") if self.is_multivariate else table  # type: ignore[return-value]
