"""The base class of hypotheses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.display import Part, Result
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.model import evaluation
from ou_pymc.model.model import Model
from ou_pymc.model.support import check_options
from ou_pymc.phylo import Dataset

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

    from ou_pymc.inference.fit import Fit

type Seed = int | np.random.SeedSequence | np.random.Generator | None

REGISTRY: dict[str, type["Hypothesis"]] = {}  # every subclass that has been defined, by `family`


@dataclass(frozen=True, repr=False)
class Description(Result):
    """A hypothesis on a data set, in words, with its priors in the user's units."""

    model: Model

    def parts(self) -> list[Part]:
        model, data = self.model, self.model.data
        text = f"{model.summary.description} {model.summary.describe_history()}".strip()
        return [f"{model.label} for {data.label} in {data.n:,} species", text, model.describe_priors()]


@dataclass(frozen=True)
class Hypothesis(ABC):
    """An immutable statement of how a trait evolved. It holds no trait values.

    `BM`, `OU`, `NP`, `EB`, `Lambda`, `Shifts`, `VariableRates` and `Custom` are hypotheses.
    """

    family: ClassVar[str]  # its key in `REGISTRY` and in saved fits

    def __init_subclass__(cls) -> None:
        """Register the class. A user's has a prefix, so that it never replaces a built-in one."""
        cls.family = cls.__name__ if cls.__module__.rpartition(".")[0] == __package__ else f"user.{cls.__name__}"
        REGISTRY[cls.family] = cls

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        """Refuse an option that only other hypotheses take. Python itself refuses one that none takes."""
        names = [*options, *(["regimes"] if arguments and not cls.__match_args__ else [])]
        check_options(cls.__name__, [name for name in names if name not in cls.__dataclass_fields__])
        return super().__new__(cls)

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name, such as `OU(diet)`."""

    @abstractmethod
    def bind(self, data: Dataset, guided: bool = True) -> Model:
        """Build the model for `data`. If `guided`, stochastic maps may be importance-sampled given the trait."""

    def classical(self, data: Dataset, guided: bool = True) -> Model:
        """As `bind`, for maximum likelihood: no noise unless it is requested, and no sampled history."""
        return self.bind(data, guided)

    def bind_params(self, data: Dataset, params: Mapping[str, Any], guided: bool = False) -> Model:
        """As `classical`, with the optional terms that `params` has values for."""
        return self.classical(data, guided)

    def share_predictor_model(self, data: Dataset, others: Iterable[Any]) -> Self:
        """A copy whose latent predictors also condition on the regimes and predictors of `others`.

        Otherwise regimes with no effect on the trait could win, by carrying information on a predictor's true value.
        """
        return self

    def columns(self, data: Dataset) -> list[str | int] | None:
        """The columns of the table that it reads, or None if that cannot be known."""
        return None

    def takes_prior(self, name: str) -> bool:
        """Whether `with_priors` accepts this quantity."""
        return False

    def with_priors(self, **priors: Any) -> Self:
        """A copy with other priors on some quantities, given as for the argument `priors`."""
        raise Unsupported(f"{self.label} states its priors in its own code. Change them there.")

    def with_defaults(self, change: DefaultPriors | Mapping[str, float]) -> Self:
        """A copy with other numbers in the default priors, or with those multiplied by factors."""
        raise Unsupported(f"{self.label} states its priors in its own code. Change them there.")

    def describe(self, data: Dataset) -> Description:
        """The model for these data in words, with every prior."""
        return Description(self.bind(data, guided=False))

    def model(self, data: Dataset) -> "pm.Model":
        """A plain PyMC model of these data, to sample with `pm.sample` or to look into."""
        bound = self.bind(data)
        bound.validate()
        return bound.build_pymc_model()

    def wrap(self, data: Dataset, idata: "xr.DataTree") -> "Fit":
        """A `Fit` from what `pm.sample` returned for `self.model(data)`. Draws of any other model are refused."""
        from ou_pymc.inference.wrap import wrap_posterior  # PyMC loads only when it is needed.

        return wrap_posterior(self.bind(data), idata)

    def loglik(self, data: Dataset, **params: Any) -> float:
        """The joint log-density of the trait.

        Parameters
        ----------
        data : the trait and its tree.
        **params : a number for each parameter, or `{name: number}` for one that differs by regime or predictor.
        """
        return evaluation.evaluate_log_likelihood(self.bind_params(data, params, guided=True), params)

    def simulate(
        self, data: Dataset, size: int | None = None, seed: Seed = None, **params: Any
    ) -> pd.DataFrame | pd.Series:
        """Traits for the species that have a value, at parameters given as for `loglik`.

        Returns
        -------
        A row for each of `size` data sets and a column a species, or one Series without `size`.
        """
        if size is not None and size < 1:
            raise InputError(f"Simulate at least one data set, not {size}.")
        traits = evaluation.simulate_at_params(
            self.bind_params(data, params), params, size or 1, np.random.default_rng(seed)
        )
        return pd.DataFrame(traits.reshape(size, -1), columns=data.index) if size else data.labelled(traits[0])

    def statistics(self, data: Dataset, file_order: bool, params: Mapping[str, Any]) -> pd.Series:
        """Compute the result of `contrast_statistics`."""
        return evaluation.compute_statistics(self.bind_params(data, params), params, file_order)


def require_dataset(data: object) -> None:
    if not isinstance(data, Dataset):
        raise InputError(f"Expected a Dataset, not {type(data).__name__}. Make one with ou.load.")
