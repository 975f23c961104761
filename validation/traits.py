from validation.calibration import MULTIVARIATE, run_calibration


def section():
    return run_calibration(list(MULTIVARIATE), 80, chains=2, draws=300, tune=200)
