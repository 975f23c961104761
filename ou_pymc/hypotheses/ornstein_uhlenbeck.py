"""The Ornstein-Uhlenbeck hypothesis, with regimes that are specified in advance."""

from dataclasses import KW_ONLY, dataclass

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.builtin import PaintedHypothesis, normalize_names
from ou_pymc.processes.ornstein_uhlenbeck import OUProcess

PULLS = "shared", "each", "symmetric", "full"


@dataclass(frozen=True)
class OU(PaintedHypothesis):
    """Ornstein-Uhlenbeck: the trait diffuses at the rate `sigma2` and reverts towards its regime's optimum `theta`.

    It covers half the way in one half-life, ln 2 / `alpha`: dX = alpha (theta - X) dt + sigma dW.

    Parameters
    ----------
    regimes : a column of tip states, a `Painting`, a list of them, or `Stochastic(column)`. Without any, there is
        one optimum.
    merge : `{old: new}` relabels regimes, after any reconstruction. Those given one name share an optimum.
    root : "stationary" (drawn from the root regime's stationary distribution), "optimum" (fixed at that regime's
        theta) or "free" (a parameter `x0`).
    vary : what else differs among regimes: any of "sigma2", "alpha" and "beta", the slopes.
    priors : maps a quantity to a PyMC distribution in your units (`pm.Gamma.dist(2, 1)`), to a number that fixes
        it, or to `{regime: either}`.
    defaults : a `DefaultPriors`, with the numbers in the priors on the rest.
    noise : whether there is an extra variance at the tips. By default a posterior has one, and allows for a visibly
        rounded trait, while `fit_ml`, `loglik` and `simulate` have none. `False` gives the papers' models everywhere.
    sampled : whether a posterior samples the history of a column. If not, it holds one reconstruction fixed.
    predictors : what enters the tips' mean directly, as in phylogenetic regression: columns, or formula terms such as
        "log(mass)" and "log(mass):diet". Their gaps, and any standard errors that were loaded, are allowed for.
    tracks : the predictors that move the optimum instead, while the trait lags behind. They are Brownian.
    predictor_covariates : the model of a predictor with errors or gaps conditions on the regimes and the exact
        predictors; these are further columns, terms or `Painting`s for it. Hypotheses that are fitted or compared
        together get each other's.
    pull : for several traits, `alpha` is one number ("shared"), one for "each" trait, a "symmetric" matrix, or a "full"
        one, in which one trait can drag another. `sigma2` is a matrix, and `loglik` takes a matrix for either.
    independent : for several traits, that their changes and their noise are uncorrelated. Compare it with the default
        to ask whether they evolve independently.
    """

    _: KW_ONLY
    sampled: bool = True
    root: str = "stationary"
    vary: tuple[str, ...] = ()
    tracks: tuple[str, ...] = ()
    pull: str = "shared"

    process_type = OUProcess

    def __post_init__(self) -> None:
        self._validate_vary("alpha", "sigma2", "beta")
        if self.pull not in PULLS:
            raise InputError(f"There is no pull {self.pull!r}. Use one of {format_list(list(map(repr, PULLS)))}.")
        if self.independent and self.pull in PULLS[2:]:
            raise InputError(f"Under a {self.pull} pull the traits are not independent. Use pull='each'.")
        self._set_fields(tracks=normalize_names(self.tracks), root=self.root or "stationary")
        super().__post_init__()
