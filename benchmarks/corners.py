import pandas as pd
from matplotlib.figure import Figure

import ou_pymc as ou
from benchmarks.common import simulate_dataset, time_call, write_temporary_files

SHAPES, SIZES = ("balanced", "ladder", "polytomous"), (30, 300, 3000, 30_000)
FIT_OPTIONS = {"seed": 1, "progress": False}


def render_plot(plot, *arguments):
    figure = Figure()
    plot(*arguments, ax=figure)
    figure.draw_without_rendering()


def time_public_calls(tip_count, shape):
    """Return the wall time in seconds of each public call, by name."""
    times, hypothesis, shift_hypothesis = {}, ou.OU("diet", noise=False, sampled=False), ou.Shifts(rates=0, noise=False)

    def record_time(name, function, *arguments, **keywords):
        times[name], result = time_call(lambda: function(*arguments, **keywords))
        return result

    with write_temporary_files(simulate_dataset(tip_count, seed=11, shape=shape)) as directory:
        data = record_time("load", ou.load, directory / "tree.nwk", directory / "traits.csv", "y")
        record_time("paint", data.paint, "diet")
        record_time("draw_paintings, 20", data.draw_paintings, "diet", 20, seed=1)
        ml_fit = record_time("fit_ml", ou.fit_ml, data, hypothesis)
        record_time("loglik", hypothesis.loglik, data, **ml_fit.params)
        record_time("simulate, 100", hypothesis.simulate, data, 100, 1, **ml_fit.params)
        record_time("model", hypothesis.model, data)
        record_time("print an MLFit", repr, ml_fit)
        record_time("intervals", ml_fit.intervals)
        record_time("identifiability", ou.identifiability, data, hypothesis)
        record_time("bootstrap, 20", ou.bootstrap, ml_fit, 20, **FIT_OPTIONS)
        record_time("power, 10", ou.power, ml_fit, size=10, **FIT_OPTIONS)
        record_time("search_shifts", ou.search_shifts, data, max_shifts=10, test=False)
        fit = record_time("fit", ou.fit, data, hypothesis, **FIT_OPTIONS)
        record_time("print a Fit", repr, fit)
        record_time("adequacy", ou.adequacy, fit)
        record_time("sensitivity", ou.sensitivity, fit)
        record_time("ancestors", fit.ancestors)
        record_time("save", fit.save, directory / "fit.nc")
        record_time("open_fit", ou.open_fit, directory / "fit.nc")
        record_time("plot_data", render_plot, ou.plot_data, data, "diet")
        del fit
        fit = record_time("fit Shifts, 250 draws", ou.fit, data, shift_hypothesis, draws=250, tune=250, **FIT_OPTIONS)
        record_time("print Shifts", repr, fit)
        record_time("shifts above 0.01", fit.shifts, 0.01)
        record_time("write_tree", fit.write_tree, directory / "shifts.nex")
    return times


def section():
    time_public_calls(30, "yule")
    times = {
        tip_count: pd.DataFrame([time_public_calls(tip_count, shape) for shape in SHAPES]).max() for tip_count in SIZES
    }
    method = """Seconds for each call with warm caches, on three-regime data: the slowest of a balanced tree, a ladder
    and a tree of polytomies. The models have no noise, one painting and one rate, and the search is not tested; the
    sections above give the cost of those."""
    return [
        method,
        pd.DataFrame({f"{tip_count:,} tips": column for tip_count, column in times.items()}).rename_axis("Call"),
    ]
