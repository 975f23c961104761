"""The trees and paintings that a model's likelihood is averaged over."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.layout import History, collect_regimes, paint_single_regime
from ou_pymc.phylo import Dataset, Painting, Tree
from ou_pymc.phylo.markov import MODELS, MarkovModel
from ou_pymc.phylo.names import find_name_indices, match_names, to_name


@dataclass(frozen=True)
class Stochastic:
    """Regimes from a column, under a Markov model of your choice.

    `fit` samples their history with the trait. Maximum likelihood, and a fit to a sample of trees, average the
    likelihood over paintings that are drawn beforehand.

    Parameters
    ----------
    column : the tips' states.
    model : the Markov model's rates: "equal", "ordered" or "free".
    size, seed : the number of paintings, and the seed that they are drawn from.
    guided : whether to steer the paintings towards those that carry the average, and weight them to match.
        Otherwise they are drawn without regard to the trait and weigh the same, which needs vastly more of them.
    order : the states in order, for an ordered model whose states are not numbered.
    """

    column: str | int
    model: str = "equal"
    size: int = 200
    seed: int = 0
    guided: bool = True
    order: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", None if self.order is None else tuple(self.order))
        if self.size < 1:
            raise InputError(f"Cannot draw {self.size} paintings. Ask for at least one.")

    def draw(self, data: Dataset, size: int, seed: Any, trees: Any = None) -> list[Painting]:
        """Draw `size` paintings from the Markov model, conditional on the tip states but not on the trait."""
        return data.draw_paintings(self.column, size, model=self.model, order=self.order, seed=seed, trees=trees)


class Sampled(NamedTuple):
    """Regimes from a column, whose history is a latent variable."""

    column: str | int
    model: str
    order: tuple[str, ...] | None


type Regimes = str | int | Painting | Sequence[Painting] | Stochastic | None


def merge_regime_names(merge: Mapping[Any, str], regimes: Sequence[str]) -> list[str]:
    """Apply the mapping `merge`, `{old: new}`, to each of `regimes`."""
    indices = match_names([to_name(old) for old in merge], regimes).tolist()
    renamed = dict(zip(indices, map(to_name, merge.values()), strict=True))
    return [renamed.get(index, name) for index, name in enumerate(regimes)]


@dataclass(frozen=True, eq=False)
class Histories:
    trees: tuple[Tree, ...]
    paintings: tuple[Painting, ...] = ()
    regimes: tuple[str, ...] = ("all",)  # those that have parameters
    unmerged: Mapping[str, str] | None = None  # maps each original regime to its merged name
    log_weights: np.ndarray | None = None  # of importance-sampled paintings, relative to equal weights
    log_weight_error: float = 0.0  # the Monte Carlo error of their common factor
    sampled: MarkovModel | None = None  # of a history that is sampled; the one painting is then only its reconstruction

    @classmethod
    def from_regimes(cls, data: Dataset, regimes: Regimes | Sampled, merge: Mapping[Any, str]) -> Histories:
        """Read, reconstruct or draw the paintings that `regimes` specifies, and relabel them by `merge`."""
        if regimes is None:
            return cls(data.trees)
        sampled = data.markov(*regimes) if isinstance(regimes, Sampled) else None
        paintings = [sampled.painting] if sampled else _resolve_paintings(regimes, data)
        names = list(sampled.states.names) if sampled else collect_regimes(paintings)
        if not merge:
            return cls(data.trees, tuple(paintings), tuple(names), sampled=sampled)
        find_name_indices(merge, names, "regime")
        paintings = [
            p.relabel(dict(zip(p.regimes, merge_regime_names(merge, p.regimes), strict=True))) for p in paintings
        ]
        unmerged = dict(zip(names, merge_regime_names(merge, names), strict=True))
        return cls(data.trees, tuple(paintings), tuple(sorted(set(unmerged.values()))), unmerged, sampled=sampled)

    def restore_reconstruction(self, paintings: Sequence[Painting] | None) -> Histories:
        """A sampled history with the reconstruction of a saved fit, whose root regime the priors depend on.

        A file without `paintings` was fitted with ties broken by the states' names.
        """
        if paintings is None and self.sampled:
            painting = self.sampled.reconstruct()
            paintings = [painting.relabel({name: (self.unmerged or {}).get(name, name) for name in painting.regimes})]
        return replace(self, paintings=tuple(paintings or ()))

    @property
    def members(self) -> tuple[History, ...]:
        return self.paintings or self.trees

    @property
    def height(self) -> float:
        return sum(tree.height for tree in self.trees) / len(self.trees)

    @property
    def chosen_from_data(self) -> bool:
        return any(painting.chosen_from_data for painting in self.paintings)

    @property
    def root_regime(self) -> int:
        """The index in `regimes` of the most frequent root regime."""
        roots = Counter(painting.root for painting in self.paintings if painting.root in self.regimes)
        return self.regimes.index(roots.most_common(1)[0][0]) if roots else 0

    @property
    def first(self) -> Painting:
        """The first painting of the first tree, or a single-regime painting of that tree."""
        candidates = (painting for painting in self.paintings if painting.tree is self.trees[0])
        return next(candidates, None) or paint_single_regime(self.trees[0], self.regimes[0])

    def compute_node_regime_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the total of `weights` by node of the first tree and regime. Other trees use each clade's MRCA."""
        tree, node_indices = self.trees[0], {id(self.trees[0]): np.arange(self.trees[0].num_nodes)}
        regime_weights = np.zeros((tree.num_nodes, len(self.regimes)))
        for painting, weight in zip(self.paintings, weights, strict=True):
            if id(painting.tree) not in node_indices:
                node_indices[id(painting.tree)] = np.array(
                    [painting.tree.mrca(tree.clade(n)) for n in range(tree.num_nodes)]
                )
            regimes = np.array(painting.regimes)[painting.node_regime]
            regime_weights += weight * (regimes[node_indices[id(painting.tree)], None] == np.array(self.regimes))
        return regime_weights

    def describe(self) -> str:
        """Describe the source of the regimes, and the trees that are averaged over."""
        if markov := self.sampled:
            description = f"The history of {markov.states.column} is sampled with the trait, given the tips' states"
            return " ".join([f"{description}, under {MODELS[markov.model]} Markov model.", *markov.states.remarks])
        sentences = [f"The likelihood is averaged over {len(self.trees)} trees."] if len(self.trees) > 1 else []
        if len(self.paintings) <= 1:
            return " ".join([*sentences, *(painting.describe() for painting in self.paintings)])
        changes = np.percentile([painting.num_changes for painting in self.paintings], [2.5, 50, 97.5])
        root, root_count = Counter(painting.root for painting in self.paintings).most_common(1)[0]
        sentences.append(
            f"Regimes from {len(self.paintings):,} paintings ({self.paintings[0].source or 'as given'}): "
            f"{root} at the root in {root_count / len(self.paintings):.0%}, and {changes[1]:.0f} changes "
            f"(95% in {changes[0]:.0f} to {changes[2]:.0f})."
        )
        return " ".join([*sentences, self.paintings[0].contradiction]).strip()


def _resolve_paintings(regimes: Any, data: Dataset) -> list[Painting]:
    if isinstance(regimes, Stochastic):
        return regimes.draw(data, regimes.size, regimes.seed)
    if isinstance(regimes, str | int):
        return [data.paint(regimes)] if len(data.trees) == 1 else data.paint_each(regimes)
    return data.align(regimes)
