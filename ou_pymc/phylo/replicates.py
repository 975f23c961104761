"""Selection of the table rows that contribute to each species' predictor value."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from ou_pymc.phylo.dataset import Dataset


class RowSelection(NamedTuple):
    """Each selected row's `inputs` and tip index. Without replicates, a species has at most one row."""

    inputs: dict[str, np.ndarray]
    tips: np.ndarray
    row_counts: np.ndarray  # by tip

    @classmethod
    def from_inputs(cls, data: "Dataset", inputs: Mapping[str, np.ndarray]) -> Self:
        """Select each species' rows that have all `inputs`, restricted to those with a trait value if any has one."""
        frame, tips = pd.DataFrame(inputs), data.table.index.get_indexer(data.columns.rows.index)

        def has_any_in_species(mask: np.ndarray) -> np.ndarray:
            return np.isin(tips, tips[mask])

        is_selected = frame.notna().all(axis=1).to_numpy()
        if data.records is not None:
            # Inputs that share no row, as from separate tables, are completed with the species' means.
            is_partial = frame.notna().any(axis=1).to_numpy() & ~has_any_in_species(is_selected)
            frame = frame.fillna(frame.groupby(tips).transform("mean"))
            is_selected = is_selected | (is_partial & frame.notna().all(axis=1).to_numpy())
            if data.trait in data.records:
                is_paired = is_selected & data.records[data.trait].notna().to_numpy()
                is_selected = is_paired | (is_selected & ~has_any_in_species(is_paired))
        selected = {key: column.to_numpy()[is_selected] for key, column in frame.items()}
        return cls(selected, tips[is_selected], np.bincount(tips[is_selected], minlength=data.tree.num_tips))

    @property
    def has_rows(self) -> np.ndarray:
        return self.row_counts > 0

    def average_by_tip(self, values: np.ndarray) -> np.ndarray:
        """NaN for a tip with no rows. A value that is the same in all of a tip's rows is returned exactly."""
        offsets = np.full(self.row_counts.size, np.nan)
        offsets[self.tips] = np.where(np.isfinite(values), values, 0.0)
        sums = np.bincount(self.tips, values - offsets[self.tips], offsets.size)
        return offsets + sums / np.maximum(self.row_counts, 1)
