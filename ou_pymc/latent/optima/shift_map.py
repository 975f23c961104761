"""Posterior summaries by branch of shifts or jumps that multiple traits share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Sample, format_row_name
from ou_pymc.files import PathLike
from ou_pymc.latent.shift_map import INTERVAL_SUFFIXES, ShiftMap, format_directions
from ou_pymc.phylo import Dataset


@dataclass(frozen=True, eq=False, repr=False)
class SharedShiftMap(ShiftMap):
    """Inherited fields describe the first trait. Tables have columns for every trait's map, and a column `moves`."""

    each: tuple[ShiftMap, ...] = ()

    def _add_trait_columns(
        self, table: pd.DataFrame, trait_tables: Sequence[pd.DataFrame], suffixes: Sequence[str]
    ) -> pd.DataFrame:
        traits, names = self.data.traits, [name for name in ("effect", "size", self.level) if name in table]
        signs = np.array(
            [(trait_table.size_lower > 0) * 1 - (trait_table.size_upper < 0) for trait_table in trait_tables]
        ).T
        columns = {
            format_row_name(name, trait) + suffix: trait_table[name + suffix].to_numpy()
            for name in names
            for trait, trait_table in zip(traits, trait_tables, strict=True)
            for suffix in suffixes
        }
        table = table.drop(columns=[name + suffix for name in names for suffix in suffixes])
        table.insert(list(table).index("probability") + 1, "moves", [format_directions(traits, row) for row in signs])
        return pd.concat([table, pd.DataFrame(columns, table.index)], axis=1)

    def table(self, min_probability: float, prob: float) -> pd.DataFrame:
        """The column `moves` lists the traits whose interval for `size` excludes zero."""
        trait_tables = [trait_map.table(min_probability, prob) for trait_map in self.each]
        return self._add_trait_columns(trait_tables[0], trait_tables, INTERVAL_SUFFIXES)

    @cached_property
    def placements(self) -> pd.DataFrame:
        nodes = [group[0] for group in self.groups]
        trait_tables = [
            trait_map.table(self.probability[nodes].min(initial=1), 0.95).loc[nodes] for trait_map in self.each
        ]
        return self._add_trait_columns(self.each[0].placements, trait_tables, INTERVAL_SUFFIXES[:1])

    def write(self, path: PathLike) -> None:
        levels = {f"{self.level}_{trait_map.data.trait}": trait_map.optimum for trait_map in self.each if self.level}
        self.tree.write(path, levels | {"probability": self.probability})


def build_shared_shift_map(data: Dataset, sample: Sample, prior_counts: np.ndarray, **overrides: Any) -> ShiftMap:
    joint_map = replace(ShiftMap.from_optimum_shifts(data, sample, prior_counts), **overrides)
    if len(data.each) == 1:
        return joint_map
    root_offsets = np.broadcast_to(joint_map.root_offset, joint_map.root.shape)
    trait_maps = tuple(
        replace(
            joint_map,
            data=trait_data,
            sizes=joint_map.sizes[..., i],
            root=joint_map.root[:, i],
            root_offset=root_offsets[:, i],
        )
        for i, trait_data in enumerate(data.each)
    )
    first_fields = {item.name: getattr(trait_maps[0], item.name) for item in fields(joint_map)}
    return replace(SharedShiftMap(**first_fields, each=trait_maps), data=data)
