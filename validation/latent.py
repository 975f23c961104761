from validation.calibration import LATENT, run_calibration


def section():
    return run_calibration(list(LATENT), 120)
