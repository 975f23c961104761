from validation.calibration import SLOPES, run_calibration


def section():
    return run_calibration(list(SLOPES), 100)
