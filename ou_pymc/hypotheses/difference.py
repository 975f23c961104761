"""Brownian motion with a constant difference between the regimes' species."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ou_pymc.hypotheses.builtin import FrozenDict, UnpaintedHypothesis
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.markov import order_states
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.processes.brownian import DifferenceProcess


@dataclass(frozen=True)
class Difference(UnpaintedHypothesis):
    """A rival that `compare` adds. `groups` has the regime of each tip, before the leader's `merge` if `unmerged`."""

    groups: Mapping[str, str] = field(default_factory=FrozenDict)
    vary: tuple[str, ...] = ()
    unmerged: bool = False

    process_type = DifferenceProcess

    def __post_init__(self) -> None:
        self._set_fields(groups=FrozenDict(self.groups))
        self._validate_vary("beta")
        super().__post_init__()

    @property
    def label(self) -> str:
        return f"BM+difference{'+slopes' if self.vary else ''}{' unmerged' if self.unmerged else ''}"

    def terms(self, data: Dataset) -> Predictors:
        """The reference regime, on which the prior depends, is the one with the most measured species."""
        groups = np.array([self.groups[tip] for tip in data.tree.tips])
        names = np.unique(groups[data.observed])
        names = names[order_states(data.tree, (groups[:, None] == names) & data.observed[:, None])]
        indicators = {f"regime {name}": 1.0 * (groups == name) for name in names[1:]}
        return super().terms(data).with_groups(indicators, bool(self.vary))
