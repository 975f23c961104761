"""The usual rivals of an adaptive hypothesis, after Cressler, Butler and King (2015)."""

from dataclasses import replace
from itertools import combinations
from typing import Any

from ou_pymc.core.histories import Histories, Regimes, merge_regime_names
from ou_pymc.hypotheses.brownian import BM
from ou_pymc.hypotheses.builtin import BuiltinHypothesis
from ou_pymc.hypotheses.independent import NP
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.hypotheses.shifts import Shifts
from ou_pymc.hypotheses.variable_rates import VariableRates
from ou_pymc.parameters.standard import MAX_COUPLED_TRAITS
from ou_pymc.phylo import Dataset


def panel(
    data: Dataset, regimes: Regimes = None, *, shifts: bool = True, convergent: Any = False, **options: Any
) -> dict[str, BuiltinHypothesis]:
    """BM, OU1, OU on the regimes and on each merger of two if they are three, NP, Shifts and VariableRates.

    With predictors it adds an OU with slopes by regime. Tracked predictors are direct in the hypotheses without an
    optimum, and in additional OUs. With multiple traits it adds an OU with `independent=True`.

    Parameters
    ----------
    data : from `load`.
    regimes : as for `OU`.
    shifts : whether to include Shifts and VariableRates. They need one tree, and have no maximum-likelihood fit.
    convergent : whether to add shifts to optima that are shared.
    **options : those of `OU`. The other hypotheses take those that apply.

    Returns
    -------
    Hypotheses by name, for `fit` or `fit_ml`.
    """
    requested = OU(regimes, **options)
    can_vary_slopes = regimes is not None and requested.predictors + requested.tracks and len(data.traits) == 1
    varying_slopes = replace(requested, vary=(*requested.vary, "beta")) if can_vary_slopes else None
    priors = {
        name: prior for name, prior in requested.priors.items() if name != "beta" or not requested.slopes_by_regime
    }
    common_slopes = replace(requested, vary=tuple(set(requested.vary) - {"beta"}), priors=priors)
    shared_options: dict[str, Any] = {
        "predictors": common_slopes.predictors + common_slopes.tracks,
        "defaults": common_slopes.defaults,
    }
    shared_options |= {
        "independent": common_slopes.independent,
        "predictor_covariates": common_slopes.predictor_covariates,
    }
    hypotheses: dict[str, BuiltinHypothesis] = {
        "BM": BM(noise=common_slopes.noise, **shared_options),
        "OU1": replace(common_slopes, regimes=None, merge={}, vary=(), priors={}, sampled=True),
    }
    regime_names = common_slopes.classical(data, guided=False).histories.regimes
    if len(regime_names) == 3:
        unmerged_names = Histories.from_regimes(data, common_slopes.regimes, {}).regimes
        targets = merge_regime_names(common_slopes.merge, unmerged_names)
        for pair in combinations(regime_names, 2):
            merged_name = "+".join(pair)
            merge = {old: merged_name if new in pair else new for old, new in zip(unmerged_names, targets, strict=True)}
            hypotheses[f"OU2 {merged_name}"] = replace(common_slopes, merge=merge, priors={})
    if len(regime_names) > 1:
        hypotheses[f"OU{len(regime_names)}"] = common_slopes
        hypotheses |= {f"OU{len(regime_names)} slopes": varying_slopes} if varying_slopes else {}
    for name in (f"OU{len(regime_names)}", f"OU{len(regime_names)} slopes") if common_slopes.tracks else ():
        if (hypothesis := hypotheses.get(name)) is not None:
            direct_priors = {key: prior for key, prior in hypothesis.priors.items() if key != "beta"}
            hypotheses[f"{name} direct"] = replace(
                hypothesis, predictors=hypothesis.predictors + hypothesis.tracks, tracks=(), priors=direct_priors
            )
    if len(data.traits) > 1 and not common_slopes.independent:
        diagonal = replace(
            common_slopes if len(regime_names) > 1 else hypotheses["OU1"],
            pull="shared" if common_slopes.pull == "shared" else "each",
        )
        hypotheses[f"OU{len(regime_names)} independent"] = replace(diagonal, independent=True)
    hypotheses["NP"] = NP(
        regimes, merge=common_slopes.merge, noise=False if common_slopes.noise is False else None, **shared_options
    )
    if (shifts or convergent) and len(data.trees) == 1 and len(data.traits) <= MAX_COUPLED_TRAITS:
        shared_options |= {"vary": ("beta",) if requested.slopes_by_regime else ()}
        expected = min(Shifts(**shared_options).expected, (data.tree.num_nodes - 1) / 4)
        hypotheses["shifts"] = relaxed = Shifts(
            expected, root=options.get("root"), noise=common_slopes.noise, **shared_options
        )
        hypotheses |= {"convergence": replace(relaxed, convergent=True)} if convergent else {}
        hypotheses["VariableRates"] = VariableRates(noise=common_slopes.noise, **shared_options)
    return hypotheses
