"""Sampler settings."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from ou_pymc.errors import InputError


class Stream(IntEnum):
    """The purpose of a random number stream. Streams are independent of each other, and of the order of use."""

    SAMPLER = 0
    LATENT = 1
    EVIDENCE = 2
    MEMBERS = 3
    PREDICTIVE = 4
    REPLICAS = 5


@dataclass(frozen=True)
class Settings:
    """With `draws=None`, a sampler retries with longer runs and stricter settings until the chains converge."""

    seed: int
    chains: int = 4
    draws: int | None = None
    tune: int | None = None
    target_accept: float = 0.9
    prior_only: bool = False
    progress: bool = True
    wrapped: bool = False  # The user called `pm.sample`; `seed` applies only to later computations.
    name: str = ""  # the user's name for the hypothesis

    def __post_init__(self) -> None:
        for name, minimum in (("seed", 0), ("chains", 1), ("draws", 4), ("tune", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= minimum):
                raise InputError(f"{name} must be a whole number, at least {minimum}, not {value!r}.")
        if not 0 < self.target_accept < 1:
            raise InputError(f"target_accept must lie between 0 and 1, not at {self.target_accept}.")

    def rng(self, stream: Stream, *index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, *index])

    def with_automatic_length(self) -> Settings:
        """Return settings with the same seed that sample until convergence."""
        return replace(self, chains=4, draws=None, tune=None, wrapped=False)
