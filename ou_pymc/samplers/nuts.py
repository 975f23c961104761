"""NUTS by nutpie, on any density that is a C function."""

import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import nutpie
import pyarrow
from nutpie import _lib
from nutpie.sample import CompiledModel

from ou_pymc.compilation.linking import raise_link_error
from ou_pymc.core.draws import Sample
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.errors import InputError
from ou_pymc.kernels.posterior import record_position
from ou_pymc.progress import create_progress_bar
from ou_pymc.threads import get_core_count

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

STATS = ("diverging", "energy", "logp", "n_steps", "step_size")
# (draws, tune, minimum target_accept) of each retry after non-convergence or divergences.
RETRIES = ((2000, 1000, 0.97), (2000, 1500, 0.995), (4000, 2000, 0.999))
# The low-rank metric stalls chains when the dimension far exceeds the draw count of a warm-up window.
MAX_LOW_RANK_DIMENSION = 150


class Target(NamedTuple):
    """A log-density and gradient of `size` coordinates, as a C `function` that receives the address of `data`."""

    model: "Model"  # keeps alive the arrays that `data` points to
    size: int
    function: Any
    data: np.ndarray
    start: Callable[[np.random.Generator], np.ndarray]
    # Maps rows of sampler positions to the model's coordinates.
    coordinates: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class CompiledTarget(CompiledModel):
    """Adapts a `Target` to nutpie's model interface."""

    target: Target

    @property
    def n_dim(self) -> int:
        return self.target.size

    def _make_sampler(self, settings: Any, start: Any, threads: int, *others: Any) -> Any:
        dimension, data = self.n_dim, self.target.data.ctypes.data
        model = _lib.PyMcModel(
            _lib.LogpFunc(self.target.function.address, data, self),
            _lib.ExpandFunc(dimension, dimension, record_position.address, data, self),
            _lib.PyVariable.new_variables(
                ["u"], ["float64"], [(dimension,)], {"coordinate": dimension}, {"u": ("coordinate",)}
            ),
            dimension,
            {"coordinate": dimension},
            {},
            lambda seed: self.target.start(np.random.default_rng(seed)),
            None,
        )
        return _lib.PySampler.from_pymc(settings, threads, model, *others)


def sample_nuts(
    target: Target, settings: Settings, collect: Callable[[np.ndarray, Mapping[str, np.ndarray]], Sample]
) -> Sample:
    """Run NUTS. `collect` builds a `Sample` from the coordinates, (chains, draws, size), and the sampler statistics."""
    _link_kernels(target)
    attempts = [(settings.draws or 1000, settings.tune or 500, 0.0), *(() if settings.draws else RETRIES)]
    previous_convergence = None
    for attempt, (draws, tune, target_accept) in enumerate(attempts):
        sample = collect(
            *_run_nutpie(target, settings, attempt, draws, tune, max(target_accept, settings.target_accept))
        )
        if not sample.convergence.faults or sample.convergence.has_stalled(previous_convergence):
            break
        previous_convergence = sample.convergence
    return sample


def _link_kernels(target: Target) -> None:
    """Evaluate the density once, since nutpie cannot report an exception from loading a kernel."""
    arrays = np.zeros(target.size), np.empty(target.size), np.empty(1)
    pointers = [array.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for array in arrays]
    target.function.ctypes(target.size, *pointers, target.data.ctypes.data)
    if np.isnan(arrays[2][0]):
        raise_link_error()


def _run_nutpie(
    target: Target, settings: Settings, attempt: int, draws: int, tune: int, target_accept: float
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    with create_progress_bar(
        settings.name or target.model.label, settings.chains * (draws + tune), settings.progress
    ) as bar:

        def update_progress(chains: list[nutpie.ChainProgress]) -> None:
            bar.update(sum(chain.finished_draws for chain in chains) - bar.n)

        sampler = nutpie.sample(
            CompiledTarget({}, target),
            draws=draws,
            tune=tune,
            chains=settings.chains,
            cores=min(get_core_count(), settings.chains),
            seed=int(settings.rng(Stream.SAMPLER, attempt).integers(2**63)),
            target_accept=target_accept,
            adaptation="low_rank" if target.size <= MAX_LOW_RANK_DIMENSION else "diag",
            progress_bar=False,
            progress_callback=update_progress if settings.progress else None,
            return_raw_trace=True,
            blocking=False,  # The blocking call would return a partial trace on Ctrl-C.
        )
        try:
            positions, statistics = sampler.wait().get_arrow_trace()
        except KeyboardInterrupt:
            with suppress(Exception):
                sampler.cancel()
            raise
        except BaseException as error:  # A panic in nutpie's Rust is no Exception, and has no class to import.
            if not (isinstance(error, RuntimeError) or type(error).__name__ == "PanicException"):
                raise
            raise InputError(
                f"The sampler broke down on {target.model.label} for {target.model.data.label}: the "
                "density is not finite, or too sharp to follow. Look for extreme values, priors or branch lengths, "
                "or try noise=True."
            ) from error

    def gather_column(batches: list, name: str) -> np.ndarray:
        columns = [pyarrow.array(batch.column(name))[tune:] for batch in batches]
        return np.array([(c.flatten() if name == "u" else c).to_numpy(zero_copy_only=False) for c in columns])

    u = target.coordinates(gather_column(positions, "u").reshape(-1, target.size)).reshape(settings.chains, draws, -1)
    return u, {name: gather_column(statistics, name) for name in STATS}
