import numpy as np
import pymc as pm

import ou_pymc as ou
from benchmarks.common import measure_median_time, run_python, simulate_dataset


def build_dense_model(data):
    """OU1 with the default priors on a dense covariance. The distance matrix is precomputed."""
    tree, y = data.tree, data.values
    shared_time = np.zeros((y.size, y.size))
    for (start, stop), depth in zip(tree.tip_range, tree.depth / tree.height, strict=True):
        shared_time[start:stop, start:stop] = depth
    distances = np.add.outer(np.diag(shared_time), np.diag(shared_time)) - 2 * shared_time
    with pm.Model() as model:
        level = y.mean() + y.std(ddof=1) * pm.Normal("location", 0, 2)
        variance = y.var(ddof=1) * pm.LogNormal("sd", 0, 1.5) ** 2
        alpha = np.log(2) / pm.LogNormal("half_life", np.log(0.5), 2)
        cov = variance / -pm.math.expm1(-2 * alpha) * pm.math.exp(-alpha * distances)
        pm.MvNormal("y", level * np.ones(y.size), cov, observed=y)
    return model


def compile_density(model):
    """Return a callable that evaluates the compiled log-density and gradient at a fixed point."""
    function = pm.compile(model.value_vars, [model.logp(), model.dlogp()], trust_input=True)
    point = [np.full_like(value, 0.1) for value in model.initial_point().values()]
    return lambda: function(*point)


def print_density_times(tip_count):
    data = simulate_dataset(tip_count, regimes=1)
    calls = [compile_density(ou.OU(noise=False).model(data))] + (
        [compile_density(build_dense_model(data))] if tip_count <= 1000 else []
    )
    assert np.allclose([call()[0] for call in calls], calls[0]()[0])
    repeat_count = max(20_000 // tip_count, 1)
    print(
        measure_median_time(lambda: [calls[0]() for _ in range(repeat_count)], 2) / repeat_count,
        measure_median_time(calls[1], 2) if calls[1:] else np.nan,
    )


def section():
    rows = []
    for tip_count in (233, 1000, 100_000):
        pruning_seconds, dense_seconds, _ = run_python(
            f"from benchmarks.density import print_density_times; print_density_times({tip_count})"
        )
        rows.append(
            {
                "Tips": tip_count,
                "Ours (µs)": pruning_seconds * 1e6,
                "A tip (ns)": pruning_seconds / tip_count * 1e9,
                "Dense (µs)": dense_seconds * 1e6,
                "Ratio": dense_seconds / pruning_seconds,
            }
        )
    method = """The compiled log-density and gradient of `OU(noise=False).model(data)`, called from Python,
    against the same model on a dense `pm.MvNormal` whose matrix of distances is computed beforehand. Median times; the
    two densities agree."""
    return [method, rows]
