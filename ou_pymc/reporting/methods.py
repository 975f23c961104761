"""The methods paragraph and its supplement, generated from the fits."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from ou_pymc.checks.comparison import Comparison, describe_regime_sources
from ou_pymc.core.draws import count_draws
from ou_pymc.display import format_count, format_list
from ou_pymc.inference.fit import Fit
from ou_pymc.phylo import Dataset

# Maps each in-text citation to its reference. Only cited references are listed in the report.
BIBLIOGRAPHY = {
    "Bartoszek et al. 2012": "Bartoszek, Pienaar, Mostad, Andersson and Hansen (2012), Journal of Theoretical Biology "
    "314:204.",
    "Butler and King 2004": "Butler and King (2004), American Naturalist 164:683.",
    "Eastman et al. 2011": "Eastman, Alfaro, Joyce, Hipp and Harmon (2011), Evolution 65:3578.",
    "Hansen 1997": "Hansen (1997), Evolution 51:1341.",
    "Hansen et al. 2008": "Hansen, Pienaar and Orzack (2008), Evolution 62:1965.",
    "Ho and Ané 2014": "Ho and Ané (2014), Intrinsic inference difficulties for trait evolution with "
    "Ornstein-Uhlenbeck models, Methods in Ecology and Evolution 5:1133.",
    "Ingram and Mahler 2013": "Ingram and Mahler (2013), Methods in Ecology and Evolution 4:416.",
    "Kallioinen et al. 2024": "Kallioinen, Paananen, Bürkner and Vehtari (2024), Statistics and Computing 34:57.",
    "May and Höhna 2022": "May and Höhna (2022), Relaxed Ornstein-Uhlenbeck Models, a RevBayes tutorial.",
    "Pennell et al. 2015": "Pennell et al. (2015), American Naturalist 186:E33.",
    "Vehtari et al. 2017": "Vehtari, Gelman and Gabry (2017), Statistics and Computing 27:1413.",
}
CRITERION_DESCRIPTIONS = {
    "loo": "leave-one-out cross-validation",
    "waic": "WAIC",
    "evidence": "marginal likelihood",
    "clades": "cross-validation that leaves out whole clades",
    "aicc": "AICc",
    "bic": "BIC",
}
CHECK_DESCRIPTIONS = {
    "adequacy": "adequacy against simulated data (Pennell et al. 2015)",
    "sensitivity": "prior sensitivity by power-scaling (Kallioinen et al. 2024)",
    "identifiability": "identifiability (Ho and Ané 2014)",
}
MAX_LISTED_NAMES, MAX_WORD_COUNT = 20, 250


def format_methods(
    fits: Mapping[str, Any], comparison: Comparison | None, checks_by_fit: Mapping[str, list[str]]
) -> str:
    """Return a methods paragraph for a manuscript. `checks_by_fit` lists the checks run on each fit."""
    first_fit = next(iter(fits.values()))
    data, log_traits = first_fit.data, [trait_data.trait for trait_data in first_fit.data.each if trait_data.log]
    traits = data.trait if len(data.traits) <= 5 else f"{len(data.traits)} traits"
    scale = (
        "" if not log_traits else " (natural logarithms)" if data.log else f" ({len(log_traits)} as natural logarithms)"
    )
    trees = f"a sample of {len(data.trees):,} trees" if len(data.trees) > 1 else "one tree"
    errors = ", allowing for their standard errors" if data.se.any() else ""
    data_sentence = (
        f"We analysed {traits}{scale} in {data.n:,} species on {trees}{errors}, with ou_pymc {version('ou-pymc')}."
    )
    method_sentences = [
        *dict.fromkeys(sentence for fit in fits.values() for sentence in fit.model.list_citations()),
        _describe_fitting(fits),
    ]
    if comparison is not None and len(fits) > 1:
        method_sentences.append(f"Models were ranked by {CRITERION_DESCRIPTIONS[comparison.criterion]}.")
        if isinstance(first_fit, Fit):
            method_sentences.append(
                "We took a log Bayes factor of 3, from bridge sampling, as support, unless leave-one-out "
                "cross-validation (Vehtari et al. 2017) clearly disagreed."
            )
    if check_descriptions := [
        description
        for topic, description in CHECK_DESCRIPTIONS.items()
        if any(topic in topics for topics in checks_by_fit.values())
    ]:
        method_sentences.append(f"For the main models we checked {', '.join(check_descriptions)}.")
    method_sentences.append("The supplement has each model's definition, priors and diagnostics.")
    fitted = f"We fitted {format_count(len(fits), 'model')}"
    long_text, short_text = (
        " ".join([data_sentence, models, *method_sentences])
        for models in (f"{fitted}: {'; '.join(fits)}.", f"{fitted}.")
    )
    return long_text if len(long_text.split()) <= MAX_WORD_COUNT else short_text


def _describe_fitting(fits: Mapping[str, Any]) -> str:
    first = next(iter(fits.values()))
    if not isinstance(first, Fit):
        interval_kind = (
            "profile-likelihood intervals" if len(first.data.traits) == 1 else "intervals from its curvature"
        )
        return f"Models were fitted by maximum likelihood, with 95% {interval_kind}."
    unconverged_count = sum(not fit.converged for fit in fits.values())
    outcome = (
        f"{unconverged_count} did NOT converge"
        if unconverged_count
        else "all converged (R-hat at most 1.01, 400 or more effective draws)"
    )
    return (
        f"{'Priors alone' if first.prior_only else 'Posteriors'} were sampled by Markov chain Monte Carlo; {outcome}. "
        "Estimates are medians with 95% equal-tailed intervals."
    )


def format_supplement(fits: Mapping[str, Any], checks_by_fit: Mapping[str, list[str]]) -> list[str]:
    """Return paragraphs on the data, the regimes, each model and the software versions."""
    first_fit = next(iter(fits.values()))
    packages = (
        "ou-pymc",
        "numpy",
        "scipy",
        "numba",
        *(("pymc", "nutpie", "arviz") if isinstance(first_fit, Fit) else ()),
    )
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return [
        " ".join(_describe_data(first_fit.data)),
        *describe_regime_sources(fits),
        *(
            " ".join(filter(None, _describe_model(name, fit, checks_by_fit.get(name, []))))
            for name, fit in fits.items()
        ),
        f"This report was computed with Python {platform.python_version()}, {versions}.",
    ]


def list_references(text: str) -> list[str]:
    return [reference for citation, reference in BIBLIOGRAPHY.items() if citation in text]


def _describe_data(data: Dataset) -> list[str]:
    log_traits = [trait_data.trait for trait_data in data.each if trait_data.log]
    scale = "as given, with no transformation" if not log_traits else "after taking natural logarithms"
    scale += f" of {format_list(log_traits, MAX_LISTED_NAMES)}" if log_traits and not data.log else ""
    trees = f"{len(data.trees):,} trees, of which the first has" if len(data.trees) > 1 else "a tree with"
    unmeasured = sorted(set(data.missing) - set(data.dropped))
    sentences = [f"The values of {data.trait} were used {scale}, on {trees} {data.tree.describe()}"]
    if data.citation:
        sentences.append(f"The data are from {data.citation}")
    if data.se.any():
        sentences.append("Each species' standard error was added to its variance.")
    if any(trait_data.log and trait_data.se.any() for trait_data in data.each):
        sentences.append("Errors were put on the log scale by the delta method.")
    if data.counts is not None:
        sentences.append("Variance within species was estimated from replicates.")
    if not (data.left_out or data.missing):
        sentences.append("No species was left out.")
    for description, names in (
        ("Species absent from the tree were left out", data.left_out),
        ("Tips without a value were integrated out", unmeasured),
        ("The values of some species were dropped", data.dropped),
    ):
        if names:
            sentences.append(f"{description} ({len(names):,}): {format_list(names, MAX_LISTED_NAMES)}.")
    return sentences


def _describe_model(name: str, fit: Any, checks: list[str]) -> list[str]:
    model, bayesian = fit.model, isinstance(fit, Fit)
    sentences = [
        f"Model {name}." if name == model.label else f"Model {name} is {model.label}.",
        model.summary.description,
    ]
    if merged := [f"{old} as {new}" for old, new in (model.histories.unmerged or {}).items() if old != new]:
        sentences.append(f"Regimes were relabelled: {', '.join(merged)}.")
    if model.histories.chosen_from_data:
        sentences.append("This painting was chosen from the same data.")
    if bayesian or fit.hypothesis.priors:  # Maximum likelihood uses only the fixed values in `priors`.
        priors = model.describe_priors().prior
        label, priors = ("Priors", priors) if bayesian else ("Constraints", priors[priors.str.startswith("fixed")])
        sentences.append(f"{label}: {'; '.join(f'{row}, {description}' for row, description in priors.items())}.")
    return [
        *sentences,
        _describe_sampling(fit) if bayesian else "",
        f"We checked its {format_list(checks)}." if checks else "",
    ]


def _describe_sampling(fit: Fit) -> str:
    chain_count, source = fit.sample.chains, "by pm.sample" if fit.settings.wrapped else f"seed {fit.settings.seed}"
    return f"It had {chain_count} chains of {count_draws(fit.draws) // chain_count:,} draws ({source}). {fit.diagnosis}"
