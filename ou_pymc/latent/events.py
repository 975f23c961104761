"""The base class of the components with shifts or jumps on any branch."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, Sample, count_draws, pad_by_draw
from ou_pymc.core.settings import Settings
from ou_pymc.core.spec import BranchEvents
from ou_pymc.core.types import MarginalStatistics
from ou_pymc.errors import InputError
from ou_pymc.latent.base import GibbsComponent
from ou_pymc.latent.rates import RateShifts, count_events
from ou_pymc.latent.shift_map import ShiftMap

if TYPE_CHECKING:
    from ou_pymc.latent.optima.sharing import SharedOptimaResult
    from ou_pymc.model.model import Model

MONITORED_BRANCH_COUNT = 3  # for jumps and rate shifts: the branches on which the chains differ most have an R-hat


@dataclass(frozen=True, eq=False)
class EventComponent(GibbsComponent):
    """Its draws include `shift_node`, the tree's node below each shift or jump, padded with -1; `shift_size`; and
    `root_optimum`. The average `shift` is each branch's probability. Its Gibbs update also covers `rates`."""

    rates: RateShifts

    @property
    def events(self) -> BranchEvents:
        assert self.spec.events
        return self.spec.events

    @property
    def slope_count(self) -> int:
        """The number of slopes that can shift."""
        return len(self.spec.terms.labels) if self.events.has_slope_shifts else 0

    @abstractmethod
    def build_map(self, sample: Sample) -> ShiftMap:
        """Return the posterior of the shifts or jumps by branch."""

    @abstractmethod
    def redraw_events(self, draws: Draws, rng: np.random.Generator) -> Draws:
        """`draws` with new events from their fitted prior, for a mixed predictive check."""

    @abstractmethod
    def compute_marginal_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> MarginalStatistics:
        """The adequacy statistics that do not condition on the events."""

    def summarize_sharing(self, sample: Sample, settings: Settings) -> "SharedOptimaResult | None":
        """Which lineages reach the same optimum, if any can."""
        return None

    def locate_events(self, chain_draws: Any, draws: Draws) -> Any:
        """`chain_draws` with the branches of the events and of the rate shifts, but not their sizes."""
        nodes = self.likelihood.map_to_binary_tree(draws["shift_node"])
        return self.rates.add_to_chain(chain_draws._replace(nodes=nodes), draws)

    def name_locations(
        self, draw_count: int, draw_indices: np.ndarray, nodes: np.ndarray, kinds: np.ndarray, classes: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Named draws from an entry, sorted by draw, for each branch with an event (`kinds`) or a rate shift."""
        has_event = kinds > 0
        columns = {"shift_node": nodes[has_event]} | ({"shift_kind": kinds[has_event]} if self.slope_count else {})
        draws = {name: pad_by_draw(draw_indices[has_event], values, draw_count) for name, values in columns.items()}
        return draws | self.rates.name_draws(draw_count, draw_indices, nodes, classes)

    def name_dense_locations(self, kinds: np.ndarray, classes: np.ndarray) -> dict[str, np.ndarray]:
        """As `name_locations`, from arrays of shape (draws, branches)."""
        entries = draw_indices, branches = np.nonzero(kinds + classes)
        return self.name_locations(len(kinds), draw_indices, branches + 1, kinds[entries], classes[entries])

    def redraw_locations(self, draws: Draws, expected_counts: np.ndarray, rng: np.random.Generator) -> Draws:
        """`draws` with new branches for the events and new rate shifts."""
        kinds = np.zeros((count_draws(draws), self.rates.branch_count), np.int64)
        has_event = rng.random(kinds.shape) < expected_counts[:, None] / self.rates.branch_count
        kinds[has_event] = rng.integers(1, 4, has_event.sum()) if self.slope_count else 1
        return {**draws, **self.name_dense_locations(kinds, self.rates.redraw_classes(draws, rng))}

    def list_diagnostic_series(self, draws: Draws, probabilities: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The number of each kind of event, and indicators of the jumps and rate shifts that chains disagree on most.

        `probabilities` has those of the events and of the rate shifts, each (chains, branches).
        """
        node_arrays = [draws[name] for name in ("shift_node", "rate_node") if name in draws]
        series = [(nodes >= 0).sum(1) for nodes in node_arrays]
        for nodes, by_chain in list(zip(node_arrays, probabilities, strict=False))[not self.events.is_jump :]:
            branches = np.argsort(np.ptp(by_chain, axis=0))[-MONITORED_BRANCH_COUNT:]
            series += [(nodes == branch + 1).sum(1) for branch in branches]
        return series

    def name_averages(self, probabilities: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {"shift": probabilities[0]} | ({"rate_shift": probabilities[1]} if self.rates.probability else {})

    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        return quantities | count_events(f"n_{self.events.name}s", draws["shift_node"])

    def describe_jumps(self, table: pd.DataFrame, size_description: str) -> pd.DataFrame:
        """The `table` of priors with a row for the jumps in place of the row `expected`."""
        table = table.drop("expected", errors="ignore")
        expected_count = self.spec.hypothesis.get_expected_count(self.spec.data)
        table.loc["jumps"] = f"{expected_count:.3g} expected, each {size_description}"
        return table

    def find_clade_nodes(self, clades: Iterable[Any]) -> np.ndarray:
        """The common ancestor of each clade, which is a species or a tuple of species."""
        nodes = [self.spec.data.tree.mrca([clade] if isinstance(clade, str) else clade) for clade in clades]
        if 0 in nodes:
            raise InputError("One of those clades is the whole tree, which has no branch. Leave it out.")
        return np.array(nodes, np.int64)
