"""The plain data from which a `Model` builds its components."""

from dataclasses import KW_ONLY, dataclass, field, fields
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ou_pymc.core.histories import Histories
from ou_pymc.core.outline import Outline
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.predictors import Predictors

if TYPE_CHECKING:
    from ou_pymc.processes.base import Process


class LikelihoodKind(Enum):
    UNIVARIATE = auto()  # a scalar state
    REGRESSION = auto()  # one trait on a vector state, for latent predictors or slopes that vary
    MULTIVARIATE = auto()  # matrix parameters, for multiple traits or shared optima


class BranchEvents(NamedTuple):
    """The discrete events that a process allows at the start of any branch."""

    is_jump: bool = False  # whether an event changes the trait at once, rather than its optimum
    expected_rate_shifts: float = 0.0
    rate_dispersion: float = 0.0
    has_slope_shifts: bool = False
    is_convergent: bool = False

    @property
    def name(self) -> str:
        """The stem of the names of their variables and parameters."""
        return "jump" if self.is_jump else "shift"


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A hypothesis resolved on a data set."""

    hypothesis: Any
    data: Dataset
    histories: Histories
    terms: Predictors
    _: KW_ONLY
    likelihood_kind: LikelihoodKind = LikelihoodKind.UNIVARIATE
    noisy: bool = False  # whether the tips have an extra variance
    step: float = 0.0  # the trait's rounding step, or 0 if rounding is ignored
    noisy_predictors: bool = False  # whether latent predictors have an extra tip variance
    by_residuals: bool = True  # whether default priors scale with the regression's residuals or with the trait
    held_out: tuple[int, ...] = ()  # indices in `data.species` whose values are treated as missing
    outline: Outline | None = None  # the structure of a `Custom` model
    graph_cache: list[Any] = field(default_factory=list, compare=False)  # its compiled graph, shared among copies

    def __getstate__(self) -> dict[str, Any]:
        """Without the compiled graph, which holds addresses that are valid in this process only."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"graph_cache": []}

    @cached_property
    def process(self) -> "Process":
        return self.hypothesis.process

    @cached_property
    def events(self) -> BranchEvents | None:
        return self.process.get_events(self)

    @property
    def root(self) -> str:
        """The root convention of the kernels."""
        return self.outline.root if self.outline else self.hypothesis.root

    @property
    def has_latent_variables(self) -> bool:
        return bool(self.histories.sampled or self.events)
