"""The transformation between the observed traits and the values that the process models."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ou_pymc.core.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class LogTransform:
    """The natural logarithm of the traits for which `is_logged` is true, and the identity for the others."""

    is_logged: np.ndarray  # of the shape of one species' values
    log_jacobians: np.ndarray  # by species

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self | None:
        """None if no trait is transformed."""
        data = spec.data
        if not spec.process.is_transformed or not any(flags := list(map(spec.process.is_log_transformed, data.each))):
            return None
        values = data.values[data.observed].reshape(data.n, -1)
        return cls(np.reshape(flags, data.values.shape[1:]), -np.nansum(np.log(values[:, flags]), axis=1))

    def apply(self, traits: np.ndarray) -> np.ndarray:
        return np.log(traits, out=traits.copy(), where=self.is_logged)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Apply the inverse transformation to `values` in place."""
        return np.exp(values, out=values, where=self.is_logged)
