import numpy as np

import ou_pymc as ou
from validation.common import fit_with_rng, format_percent, run_trials, simulate_dataset, simulate_tree_with_clade

FAULTS = ("a tenfold rate in a third of the tree", "one species in the wrong unit", "a log-normal trait left unlogged")


def run_true_model_trial(rng, model):
    tree, painting = simulate_tree_with_clade(100, 33, rng)
    hypothesis, params = {
        "BM": (ou.BM(noise=False), {"sigma2": 1, "x0": 0}),
        "OU2": (ou.OU(painting, noise=False), {"alpha": 2, "sigma2": 4, "theta": [2, 0]}),
        "Shifts": (ou.Shifts(rates=0, noise=False), {"alpha": 2, "sigma2": 4, "theta": 0, "shift_sd": 4}),
    }[model]
    return {
        "alarm": not ou.adequacy(fit_with_rng(simulate_dataset(hypothesis, tree, rng, **params), hypothesis, rng)).ok
    }


def run_misspecified_trial(rng, fault, model):
    tree, painting = simulate_tree_with_clade(200, 67, rng)
    rates = {"clade": 10 if fault == FAULTS[0] else 1, "other": 1}
    data, outlier_index = simulate_dataset(ou.BM(painting), tree, rng, sigma2=rates, x0=0), rng.integers(200)
    if fault == FAULTS[1]:
        data = data.with_values(data.values + np.log(1000) * (np.arange(200) == outlier_index))
    elif fault == FAULTS[2]:
        data = data.with_values(np.exp(data.values / np.std(data.values)))
    result = ou.adequacy(fit_with_rng(data, {"BM": ou.BM(noise=False), "OU1": ou.OU(noise=False)}[model], rng))
    return {"alarm": not result.ok and (fault != FAULTS[1] or tree.tips[outlier_index] in result.outliers.index)}


def section():
    false_alarm_rates = (
        run_trials(run_true_model_trial, [{"model": model} for model in ("BM", "OU2", "Shifts")], 500)
        .groupby("model")
        .alarm.agg(format_percent)
    )
    detections = run_trials(
        run_misspecified_trial, [{"fault": fault, "model": model} for fault in FAULTS for model in ("BM", "OU1")], 100
    )
    return [
        f"""On 500 data sets of 100 tips from the model that is fitted, the verdict raises a false alarm in
        **{false_alarm_rates["BM"]}** for BM, **{false_alarm_rates["OU2"]}** for OU2 and
        **{false_alarm_rates["Shifts"]}** for Shifts. The table gives how often it catches a fault in 100 Brownian data
        sets of 200 tips, by the model fitted. The wrong unit is a factor of 1,000 in a logged trait, and counts only if
        the species is named. The log-normal trait's logarithm has standard deviation 1.""",
        detections.groupby(["fault", "model"], sort=False)
        .alarm.mean()
        .map("{:.0%}".format)
        .unstack(sort=False)
        .rename_axis("Fault"),
    ]
