"""The non-phylogenetic hypothesis."""

from dataclasses import KW_ONLY, dataclass

from ou_pymc.hypotheses.builtin import PaintedHypothesis
from ou_pymc.processes.independent import IndependentProcess


@dataclass(frozen=True)
class NP(PaintedHypothesis):
    """Non-phylogenetic: independent species, with a mean `theta` for each tip regime and variance `sigma2`.

    Parameters
    ----------
    regimes, merge, priors, defaults, noise, predictors, independent : as for `OU`.
    vary : "beta" gives each regime its own slopes.
    """

    _: KW_ONLY
    vary: tuple[str, ...] = ()

    root = "optimum"
    process_type = IndependentProcess

    def __post_init__(self) -> None:
        self._validate_vary("beta")
        super().__post_init__()
