"""Named draws, and the quantities that results report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations, product
from typing import Any, Self

import numpy as np

from ou_pymc.core.convergence import Convergence

# Parameters and latent variables by name. The first axis of each array indexes the draws, with chains concatenated.
type Draws = Mapping[str, np.ndarray]

MEMBER = "member"  # the key of each draw's tree or painting index


def count_draws(draws: Draws) -> int:
    return len(next(iter(draws.values())))


def select_draws(draws: Draws, rows: np.ndarray | slice) -> Draws:
    return {name: values[rows] for name, values in draws.items()}


def flatten_chains(by_chain: np.ndarray) -> np.ndarray:
    """Reshape (chains, draws, ...) to (chains * draws, ...)."""
    return by_chain.reshape(by_chain.shape[0] * by_chain.shape[1], *by_chain.shape[2:])


def pad_by_draw(draw: np.ndarray, values: np.ndarray, draw_count: int) -> np.ndarray:
    """Group `values` by the ascending indices `draw`, as (draw_count, max entries per draw, ...) padded with -1."""
    columns = np.arange(len(draw)) - np.searchsorted(draw, draw)
    out = np.full((draw_count, columns.max(initial=0) + 1, *values.shape[1:]), -1, values.dtype)
    out[draw, columns] = values
    return out


def draw_members(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the index of one tree or painting for each row of `weights`."""
    return (weights.cumsum(1)[:, :-1] < rng.random((len(weights), 1))).sum(1)


@dataclass(frozen=True, eq=False)
class Sample:
    """The draws and diagnostics of a sampler run."""

    chains: int
    draws: Draws
    convergence: Convergence
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)  # sampler statistics, (chains, draws)
    averages: Mapping[str, np.ndarray] = field(default_factory=dict)  # each chain's probabilities of latent states

    @property
    def member_weights(self) -> np.ndarray:
        """The probability of each tree or painting."""
        return self.averages[MEMBER].mean(0) if MEMBER in self.averages else np.ones(1)

    @property
    def sweeps(self) -> int:
        """The number of Gibbs sweeps per draw; 0 for other samplers."""
        return int(self.stats["sweeps"].max()) if "sweeps" in self.stats else 0

    def by_chain(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.chains, len(values) // self.chains, *values.shape[1:])


class Scale(Enum):
    """The scale on which a quantity's draws are compared and plotted."""

    LINEAR = auto()
    LOG = auto()
    COUNT = auto()


@dataclass(frozen=True, eq=False)
class Quantity:
    """The draws of a reported quantity: (draws,), or (draws, labels) along `dim`."""

    name: str
    values: np.ndarray
    dim: str | None = None
    labels: tuple[str, ...] = ()
    scale: Scale = Scale.LINEAR
    parameter: bool = False  # a model parameter, as opposed to a derived quantity
    minor: bool = False  # redundant, or one of very many: listed in a summary but not checked or plotted
    headline: bool = False  # included in the manuscript table
    grid: Mapping[str, tuple[str, ...]] | None = None  # the dimensions, if the labels span more than one

    @classmethod
    def from_axes(cls, name: str, values: np.ndarray, axes: Mapping[str, Sequence[str]], **options: Any) -> Self:
        """From `values` of shape (draws, *axes)."""
        grid = {dim: tuple(labels) for dim, labels in axes.items()}
        values = values.reshape((len(values), -1) if grid else len(values))
        return cls(name, values, "_".join(grid) or None, list_product_labels(grid), grid=grid, **options)

    @property
    def axes(self) -> Mapping[str, tuple[str, ...]]:
        return self.grid or ({self.dim: self.labels} if self.dim else {})

    @property
    def rows(self) -> dict[str, np.ndarray]:
        """One vector of draws for each row of a summary, such as `theta[grazer]`."""
        if not self.dim:
            return {self.name: self.values}
        return {format_row_name(self.name, label): self.values[:, i] for i, label in enumerate(self.labels)}


def list_product_labels(axes: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Return a label for each cell of the Cartesian product of `axes`, in row-major order."""
    return tuple(map(", ".join, product(*axes.values()))) if axes else ()


def list_pair_labels(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(" & ".join, combinations(names, 2)))


class Row(str):
    """The name `quantity[label]` of a summary's row. It keeps its parts, so that it is never parsed."""

    __slots__ = "label", "quantity"
    quantity: str
    label: str

    def __new__(cls, quantity: str, label: str) -> Self:
        row = super().__new__(cls, f"{quantity}[{label}]")
        row.quantity, row.label = quantity, label
        return row

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.quantity, self.label)


def format_row_name(quantity: str, label: str | None) -> str:
    return quantity if label is None else Row(quantity, label)


def get_quantity_name(row: str) -> str:
    """Return the quantity's name from a result of `format_row_name`."""
    return row.quantity if isinstance(row, Row) else row


def collect_rows(quantities: Mapping[str, Quantity]) -> dict[str, np.ndarray]:
    return {row: values for quantity in quantities.values() for row, values in quantity.rows.items()}
