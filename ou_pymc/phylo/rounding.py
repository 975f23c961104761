"""Detection of the resolution to which a trait was rounded."""

import numpy as np

MIN_TIED_FRACTION = 0.05  # minimum fraction of tied values for rounding to be considered
MIN_RELATIVE_STEP = 1e-6  # minimum step, as a fraction of the range
GRID_TOLERANCE = 0.01  # tolerance as a fraction of a step; allows for thirds written as 0.333
MAX_STEPS_BETWEEN_CLOSEST = 5  # maximum number of steps between the two closest values


def detect_rounding_step(values: np.ndarray) -> float:
    """Return the largest step of a regular grid that contains all `values`; 0 if there is none or ties are rare."""
    sorted_values = np.sort(values)
    distinct_values = (
        sorted_values[np.diff(sorted_values, prepend=-np.inf) > 1e-3 * MIN_RELATIVE_STEP * np.ptp(sorted_values)]
        - sorted_values[0]
    )
    if distinct_values.size < 2 or values.size - distinct_values.size < max(MIN_TIED_FRACTION * values.size, 2):
        return 0.0
    min_difference, value_range = np.diff(distinct_values).min(), distinct_values[-1]
    for step_count in range(1, MAX_STEPS_BETWEEN_CLOSEST + 1):
        step = value_range / round(value_range * step_count / min_difference)
        if (
            step > MIN_RELATIVE_STEP * value_range
            and np.abs(distinct_values / step - np.round(distinct_values / step)).max() < GRID_TOLERANCE
        ):
            return float(f"{step:.9g}")
    return 0.0
