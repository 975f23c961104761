"""The transform from unconstrained coordinates `u` to the parameter vector `p`, and the prior density.

A default prior is normal in `u`. Any other is compiled by PyTensor and called by address. Either fills the input
registers; a tape of arithmetic operations, traced from the priors' Python code, then computes `p`.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.compilation.intrinsics import call_address
from ou_pymc.kernels.scalar.gaussian_tree import compute_normal_logpdf

# BETA is symmetric and on the logit scale; its sd column holds the shape parameter.
NORMAL, LOG_NORMAL, LOGIT_NORMAL, CUSTOM_FAMILY, BETA = range(5)

# A row (operation, i, j, a, b) of the tape sets the next register, with x and y the registers i and j, to:
(
    AFFINE,  # a * x + b
    SUM,  # x + a * y
    PRODUCT,  # x * y
    POWER,  # x ** a
    EXP,  # exp(x)
    EXPM1,  # exp(x) - 1
    STORE,  # x, and p[j] too
    CONSTANT,  # b, and p[j] too
) = range(8)


class Prior(NamedTuple):
    coordinates: np.ndarray  # float64 (d, 3): family, mean, sd
    tape: np.ndarray  # float64 (any, 5)
    size: int  # length of p
    inputs: int  # number of registers filled before the tape runs: at least one per coordinate
    address: int  # of `logp(u, work)`, which fills `work` for the CUSTOM_FAMILY coordinates; or 0

    @classmethod
    def from_constants(cls, p: np.ndarray) -> Prior:
        """Return a prior with no coordinates that always yields `p`."""
        tape = np.zeros((p.size, 5))
        tape[:, 0], tape[:, 2], tape[:, 4] = CONSTANT, np.arange(p.size), p
        return cls(np.empty((0, 3)), tape, p.size, 0, 0)


@kernel
def allocate_prior_workspace(prior: Prior) -> np.ndarray:
    """Allocate the log prior gradient, each input's derivative in its coordinate, the registers and their adjoints."""
    return np.empty(2 * (prior.coordinates.shape[0] + prior.inputs + prior.tape.shape[0]))


@inline
def read_instruction(tape: np.ndarray, row: int) -> tuple[int, int, int, float, float]:
    return int(tape[row, 0]), int(tape[row, 1]), int(tape[row, 2]), tape[row, 3], tape[row, 4]


@kernel
def apply_prior(prior: Prior, u: np.ndarray, p: np.ndarray, work: np.ndarray) -> float:
    """Return the log prior density of `u`. Fills `p`, and `work` for `backpropagate_prior`."""
    log_density = call_address(prior.address, u.ctypes.data, work.ctypes.data) if prior.address else 0.0
    derivatives, registers = work[u.size :], work[2 * u.size :]
    for j in range(u.size):
        family, mean, sd = prior.coordinates[j, 0], prior.coordinates[j, 1], prior.coordinates[j, 2]
        if family == NORMAL:
            registers[j], derivatives[j] = u[j], 1.0
        elif family == LOG_NORMAL:
            registers[j] = derivatives[j] = math.exp(u[j])
        elif family != CUSTOM_FAMILY:
            registers[j] = 1 / (1 + math.exp(-u[j]))
            derivatives[j] = registers[j] * (1 - registers[j])
        if family == BETA:
            log_density += sd * math.log(derivatives[j]) + math.lgamma(2 * sd) - 2 * math.lgamma(sd)
            work[j] = sd * (1 - 2 * registers[j])
        elif family != CUSTOM_FAMILY:
            log_density += compute_normal_logpdf(u[j] - mean, sd * sd)
            work[j] = (mean - u[j]) / (sd * sd)

    p[:] = 0.0
    for row in range(prior.tape.shape[0]):
        operation, i, j, a, b = read_instruction(prior.tape, row)
        x = registers[i]
        if operation == AFFINE:
            x = a * x + b
        elif operation == SUM:
            x += a * registers[j]
        elif operation == PRODUCT:
            x *= registers[j]
        elif operation == POWER:
            x = 1 / x if a == -1 else x * x if a == 2 else math.sqrt(x) if a == 0.5 else x**a
        elif operation == EXP:
            x = math.exp(x)
        elif operation == EXPM1:
            x = math.expm1(x)
        else:
            p[j] = x if operation == STORE else b
        registers[prior.inputs + row] = x
    return log_density


@kernel
def backpropagate_prior(prior: Prior, dp: np.ndarray, work: np.ndarray, gradient: np.ndarray) -> None:
    """After `apply_prior`, convert the gradient `dp` in `p` to the `gradient` in the coordinates."""
    registers = work[2 * gradient.size :]
    adjoints = registers[prior.inputs + prior.tape.shape[0] :]
    adjoints[:] = 0.0
    for row in range(prior.tape.shape[0] - 1, -1, -1):
        operation, i, j, a, _ = read_instruction(prior.tape, row)
        adjoint, value = adjoints[prior.inputs + row], registers[prior.inputs + row]
        if operation == AFFINE:
            adjoints[i] += adjoint * a
        elif operation == SUM:
            adjoints[i] += adjoint
            adjoints[j] += adjoint * a
        elif operation == PRODUCT:
            adjoints[i] += adjoint * registers[j]
            adjoints[j] += adjoint * registers[i]
        elif operation == POWER:
            adjoints[i] += adjoint * a * value / registers[i]
        elif operation in (EXP, EXPM1):
            adjoints[i] += adjoint * (value + (operation == EXPM1))
        elif operation == STORE:
            adjoints[i] += dp[j]
    for j in range(gradient.size):
        gradient[j] = adjoints[j] * work[gradient.size + j]


@kernel
def apply_prior_to_draws(prior: Prior, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `p` and the log prior density for each row of `draws`."""
    p, log_densities, work = (
        np.empty((draws.shape[0], prior.size)),
        np.empty(draws.shape[0]),
        allocate_prior_workspace(prior),
    )
    for s in range(log_densities.size):
        log_densities[s] = apply_prior(prior, draws[s], p[s], work)
    return p, log_densities
