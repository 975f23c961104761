"""Any PyMC model with an observed `OrnsteinUhlenbeck` as a hypothesis."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ou_pymc.core.histories import Histories
from ou_pymc.core.outline import IgnoredStandardErrors, Outline
from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.hypotheses.base import Hypothesis, require_dataset
from ou_pymc.model.model import Model
from ou_pymc.model.support import Feature, Operation, find_violation, raise_violation
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.processes.custom import CustomProcess

if TYPE_CHECKING:
    import pymc as pm

    from ou_pymc.parameters.graph import ModelGraph


@dataclass(frozen=True)
class Custom(Hypothesis):
    """Your own PyMC model as a hypothesis, to fit, compare, check, plot and save like any other.

    Parameters
    ----------
    build : a function of a `Dataset` that returns a `pm.Model` in which the trait is an `OrnsteinUhlenbeck` or
        `RelaxedOrnsteinUhlenbeck` on `data.tree` with `observed=data.values`. Several traits are a
        `MultivariateOrnsteinUhlenbeck`. The model may observe other data too.
    name : what results call it; by default the function's name.
    """

    build: Callable[[Dataset], "pm.Model"] | None
    name: str = ""

    def __post_init__(self) -> None:
        if not (callable(self.build) or (self.build is None and self.name)):
            raise InputError(
                f"Custom needs a function that builds the model from the data, not a {type(self.build).__name__}."
            )
        function_name = getattr(self.build, "__name__", "build")
        object.__setattr__(
            self, "name", self.name or ("Custom" if function_name in ("build", "<lambda>") else function_name)
        )

    @property
    def label(self) -> str:
        return self.name

    @property
    def process(self) -> CustomProcess:
        return CustomProcess(self)

    def build_pymc_model(self, data: Dataset) -> "pm.Model":
        if self.build is None:
            raise Unsupported(
                f"{self.label} was saved without its code, which sampling it again needs. Reopen it with "
                "ou.open_fit(path, build=your_function)."
            )
        return self.build(data)

    def build_graph(self, data: Dataset) -> "ModelGraph":
        from ou_pymc.parameters.graph import ModelGraph

        return ModelGraph(self.build_pymc_model(data), data)

    def bind(self, data: Dataset, guided: bool = True) -> Model:
        from ou_pymc.parameters.inspection import build_outline

        require_dataset(data)
        graph = self.build_graph(data)
        outline = build_outline(graph, data)
        if outline.ignored_se:
            warnings.warn(IgnoredStandardErrors((), self.label, outline.ignored_se).message, stacklevel=2)
        return Model(self.build_spec(data, outline, graph_cache=[graph]))

    def bind_params(self, data: Dataset, params: Mapping[str, Any], guided: bool = False) -> Model:
        """Raise `Unsupported` before the graph is built."""
        raise_violation(find_violation([Feature.CUSTOM], Operation.GIVEN_PARAMETERS), self.label)
        return self.bind(data)

    def build_spec(self, data: Dataset, outline: Outline, **options: Any) -> ModelSpec:
        painting = outline.painting.on(data.tree)
        histories = Histories(data.trees, (painting,) if len(painting.regimes) > 1 else (), painting.regimes)
        kind = LikelihoodKind.UNIVARIATE if outline.offsets is None else LikelihoodKind.MULTIVARIATE
        predictors = Predictors.from_columns(data, ())
        return ModelSpec(self, data, histories, predictors, likelihood_kind=kind, outline=outline, **options)
