"""Serialization as JSON and two flat arrays. Reading constructs only the `KINDS`, and runs no code from the file."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ou_pymc.core.convergence import Convergence
from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.core.draws import Sample
from ou_pymc.core.histories import Stochastic
from ou_pymc.core.settings import Settings
from ou_pymc.core.types import Evidence
from ou_pymc.errors import InputError
from ou_pymc.phylo import Dataset, Painting, Tree
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.phylo.traits import Traits


class Kind(NamedTuple):
    """The tags and keys are the format. If a class or field is renamed, they stay and `make` translates."""

    make: Any
    keys: str


DATASET = (
    "trees table trait values se log counts within_ss paintings citation records aliases respelled left_out dropped "
    "ancestors coded doubts errors"
)
KINDS = {
    "tree": Kind(Tree, "parent length tips name inner_labels"),
    "painting": Kind(
        Painting,
        "tree regimes offsets segment_regime segment_length source chosen_from_data uncertainty "
        "unstated renamed contradiction",
    ),
    "dataset": Kind(Dataset, DATASET),
    "traits": Kind(Traits, f"{DATASET} names logs"),
    "predictors": Kind(
        Predictors,
        "labels dummies uses centres factors values se groups latent tracked added conditioned covariates whitened",
    ),
    "stochastic": Kind(Stochastic, "column model size seed guided order"),
    "default priors": Kind(
        DefaultPriors, "half_life half_life_spread tip_sd tip_sd_spread reach noise_sd noise_sd_spread centre spread"
    ),
    "settings": Kind(Settings, "seed chains draws tune target_accept prior_only progress wrapped name"),
    "convergence": Kind(Convergence, "r_hat ess divergences branch_gap pair_gap"),
    "evidence": Kind(Evidence, "log error"),
    "sample": Kind(Sample, "chains draws convergence stats averages"),
}
TAGS = {kind.make: tag for tag, kind in KINDS.items()}


class Packer:
    """`objects` lists each instance of the `KINDS` once, after the instances that it contains."""

    def __init__(self) -> None:
        self.arrays: dict[str, list[np.ndarray]] = {}
        self.sizes: dict[str, int] = {}
        self.objects: list[Any] = []
        self.object_indices: dict[int, int] = {}

    def pack(self, value: Any) -> Any:
        if (description := self.describe(value)) is not None:
            if id(value) not in self.object_indices:
                content = {key: self.pack(getattr(value, key)) for key in description[1]}
                self.object_indices[id(value)] = len(self.objects)
                self.objects.append([description[0], content])
            return {"object": self.object_indices[id(value)]}
        if isinstance(value, np.ndarray):
            array_name, dtype = ("floats", np.float64) if value.dtype.kind == "f" else ("integers", np.int64)
            start = self.sizes.get(array_name, 0)
            self.sizes[array_name] = start + value.size
            self.arrays.setdefault(array_name, []).append(value.ravel().astype(dtype))
            return {"array": [array_name, start, value.shape, value.dtype.name]}
        if isinstance(value, pd.DataFrame):
            columns = [self._pack_column(name, column) for name, column in value.items()]
            return {"table": [value.index.name, value.index.tolist(), columns]}
        if isinstance(value, Mapping):
            return {"dict": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [self.pack(item) for item in value]
        if hasattr(value, "owner"):
            from ou_pymc.storage.distributions import to_record

            return {"prior": to_record(value)}
        value = value.item() if isinstance(value, np.generic) else value
        return value if value is None or isinstance(value, str | Real) else str(value)

    def _pack_column(self, name: str, column: pd.Series) -> list[Any]:
        """Return the name, dtype and values; for a Categorical also its categories and whether they are ordered."""
        packed = [name, str(column.dtype), self.pack(column.astype(object).where(column.notna(), None).tolist())]
        if isinstance(column.dtype, pd.CategoricalDtype):
            packed += [self.pack(column.dtype.categories.tolist()), bool(column.dtype.ordered)]
        return packed

    def describe(self, value: Any) -> tuple[str, list[str]] | None:
        """The tag and keys of a value that is stored as an object."""
        tag = TAGS.get(type(value))
        return None if tag is None else (tag, KINDS[tag].keys.split())


class Unpacker:
    """`constructors` maps each tag to a callable that takes the tag's keys as keyword arguments."""

    def __init__(
        self, objects: list[Any], arrays: Mapping[str, np.ndarray], constructors: Mapping[str, Callable]
    ) -> None:
        self.arrays, self.constructors, self.objects = arrays, constructors, list[Any]()
        for tag, content in objects:
            self.objects.append(
                self._get_constructor(tag)(**{key: self.unpack(value) for key, value in content.items()})
            )

    def _get_constructor(self, tag: str) -> Callable:
        if tag not in self.constructors:
            raise InputError(f"it holds a {tag!r}, which this ou_pymc does not know")
        return self.constructors[tag]

    def _unpack_column(self, dtype: str, values: Any, categories: Any = None, ordered: bool = False) -> pd.Series:
        column = pd.Series(list(self.unpack(values)), dtype=object)
        if categories is None:
            return column.astype(dtype)
        return column.astype(pd.CategoricalDtype(list(self.unpack(categories)), ordered))

    def unpack(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self.unpack, value))
            case {"array": [array_name, start, shape, dtype]}:
                return self.arrays[array_name][start : start + int(np.prod(shape))].reshape(shape).astype(dtype)
            case {"table": [label, index, columns]}:
                cells = {name: self._unpack_column(*content) for name, *content in columns}
                return pd.DataFrame(cells, range(len(index))).set_axis(pd.Index(index, name=label))
            case {"tuple": [tag, items]}:
                return self._get_constructor(tag)(*self.unpack(items))
            case {"object": object_index}:
                return self.objects[object_index]
            case {"dict": pairs}:
                return dict(self.unpack(pairs))
            case {"prior": record}:
                from ou_pymc.storage.distributions import from_record

                return from_record(record)
            case dict():
                raise InputError(f"it holds a {next(iter(value), '')!r}, which this ou_pymc does not know")
        return value
