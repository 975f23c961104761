import time

import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.common import simulate_dataset, time_call, write_temporary_files
from benchmarks.corners import FIT_OPTIONS, render_plot

SIZES, SHORT_FIT_OPTIONS = (200, 2000), {"chains": 2, "draws": 100, "tune": 100, **FIT_OPTIONS}


def time_public_calls(tip_count):
    """Return the CPU seconds of each call, by name."""
    times, rng, serial_options = {}, np.random.default_rng(tip_count), {"workers": 1, **FIT_OPTIONS}

    def record_time(name, function, *arguments, **keywords):
        times[name], result = time_call(lambda: function(*arguments, **keywords), time.process_time)
        return result

    base = simulate_dataset(tip_count, seed=23)
    tree, trait_names = base.tree, [f"x{i}" for i in range(10)]
    brownian_traits = pd.DataFrame(
        np.asarray(ou.BM().simulate(base, 10, seed=rng, sigma2=1, x0=0)).T, tree.tips, trait_names
    )
    table, fixed_history_ou = base.table.join(brownian_traits), ou.OU("diet", sampled=False)
    data, multivariate_data = ou.load(tree, table, "y"), ou.load(tree, table, ["y", *trait_names[:3]])
    trees = [ou.Tree(tree.parent, tree.length * rng.lognormal(0, 0.1, tree.num_nodes), tree.tips) for _ in range(10)]

    record_time("fit_many, 10 traits by ML", ou.fit_many, tree, table, traits=trait_names, ml=True, **serial_options)
    record_time(
        "monte_carlo, 20",
        ou.monte_carlo,
        ou.fit_ml(data, ou.BM()),
        ou.fit_ml(data, fixed_history_ou),
        20,
        **serial_options,
    )
    record_time(
        "misspecification, one data set",
        ou.misspecification,
        {"OU1": ou.fit_ml(data, ou.OU())},
        size=1,
        **serial_options,
    )
    record_time("fit_ml, 20 stochastic maps", ou.fit_ml, data, ou.OU(ou.Stochastic("diet", size=20)))
    record_time("fit_ml, 10 trees", ou.fit_ml, ou.load(trees, table, "y"), fixed_history_ou)
    record_time("fit_ml, a moving optimum", ou.fit_ml, data, ou.OU(tracks=["x0"]))
    record_time("fit_ml, 4 traits", ou.fit_ml, multivariate_data, fixed_history_ou)
    record_time("search_shifts, 4 traits", ou.search_shifts, multivariate_data, max_shifts=10, test=False)
    history_fit = record_time("fit, a sampled history", ou.fit, data, ou.OU("diet"), **SHORT_FIT_OPTIONS)
    rates_fit = record_time("fit, VariableRates", ou.fit, data, ou.VariableRates(), **SHORT_FIT_OPTIONS)
    shifts_fit = record_time("fit, Shifts", ou.fit, data, ou.Shifts(), **SHORT_FIT_OPTIONS)
    slopes_fit = record_time(
        "fit, slopes by regime",
        ou.fit,
        data,
        ou.OU("diet", predictors=["x0"], vary="beta", sampled=False),
        **SHORT_FIT_OPTIONS,
    )
    multivariate_fit = record_time("fit, 4 traits", ou.fit, multivariate_data, fixed_history_ou, **SHORT_FIT_OPTIONS)
    convergent_fit = record_time(
        "fit, convergent shifts in 4 traits", ou.fit, multivariate_data, ou.Shifts(convergent=True), **SHORT_FIT_OPTIONS
    )
    record_time("adequacy, 4 traits", ou.adequacy, multivariate_fit)
    record_time("shared_optima", convergent_fit.shared_optima)
    record_time("the evidence for convergence, in full", lambda: convergent_fit.convergent.evidence)
    plots = {
        "history": history_fit,
        "rates": rates_fit,
        "shifts": shifts_fit,
        "regression": slopes_fit,
        "phenogram": slopes_fit,
    }
    for name, fit in (plots | {"morphospace": multivariate_fit, "shared_optima": convergent_fit}).items():
        record_time(f"plot_{name}", render_plot, getattr(ou, f"plot_{name}"), fit)
    with write_temporary_files(base) as directory:
        record_time("report of an MLFit", ou.report, ou.fit_ml(data, fixed_history_ou), directory / "report.html")
    return times


def section():
    time_public_calls(40)
    method = """CPU seconds with warm caches on a Yule tree. Each `fit` has two chains of 100 draws after 100 of
    warm-up, so it gives the cost of a draw and not that of converging."""
    return [
        method,
        pd.DataFrame({f"{tip_count:,} tips": time_public_calls(tip_count) for tip_count in SIZES}).rename_axis("Call"),
    ]
