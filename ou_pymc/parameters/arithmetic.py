"""Arithmetic that is generic over numbers, arrays, PyTensor variables and registers of the kernels' tape.

A prior is written once with these functions, and yields both the PyMC model and the precompiled sampler's tape.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ou_pymc.kernels.prior import AFFINE, CONSTANT, EXP, EXPM1, POWER, PRODUCT, STORE, SUM


def exp(x: Any) -> Any:
    return x.exp() if hasattr(x, "exp") else np.exp(x)


def expm1(x: Any) -> Any:
    return x.expm1() if hasattr(x, "expm1") else np.expm1(x)


def equals_constant(x: Any, value: float) -> bool:
    """Whether `x` is a real constant equal to `value`, so that an identity operation can be skipped."""
    return isinstance(x, Real) and x == value


def compute_mean_decay(x: Any) -> Any:
    """The mean of exp(-t) for t from 0 to x."""
    return 1.0 if equals_constant(x, 0) else -expm1(-x) / x


class Tape:
    """Records the operations on `inputs` as instructions `(operation, i, j, a, b)`."""

    def __init__(self, input_count: int) -> None:
        self.inputs = [Register(self, register) for register in range(input_count)]
        self.instructions: list[tuple[float, ...]] = []

    def append_instruction(self, operation: int, i: int, j: int = 0, a: float = 0.0, b: float = 0.0) -> Register:
        self.instructions.append((operation, i, j, a, b))
        return Register(self, len(self.inputs) + len(self.instructions) - 1)

    def store(self, index: int, value: Register | float) -> None:
        if isinstance(value, Register):
            self.append_instruction(STORE, value.register, index)
        else:
            self.append_instruction(CONSTANT, 0, index, b=value)

    def to_array(self) -> np.ndarray:
        return np.array(self.instructions, float).reshape(-1, 5)


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """A register of a tape."""

    tape: Tape
    register: int

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    def _add_signed(self, other: Register | float, sign: float) -> Register:
        if isinstance(other, Register):
            return self.tape.append_instruction(SUM, self.register, other.register, sign)
        return self.tape.append_instruction(AFFINE, self.register, a=1.0, b=sign * other)

    def __add__(self, other: Register | float) -> Register:
        return self._add_signed(other, 1.0)

    def __sub__(self, other: Register | float) -> Register:
        return self._add_signed(other, -1.0)

    def __rsub__(self, other: float) -> Register:
        return self.tape.append_instruction(AFFINE, self.register, a=-1.0, b=other)

    def __mul__(self, other: Register | float) -> Register:
        if isinstance(other, Register):
            return self.tape.append_instruction(PRODUCT, self.register, other.register)
        return self.tape.append_instruction(AFFINE, self.register, a=other)

    def __pow__(self, power: float) -> Register:
        if power == 2:  # The derivative of POWER divides by its base, which is 0 for an uncorrelated pair.
            return self * self
        return self.tape.append_instruction(POWER, self.register, a=power)

    def __neg__(self) -> Register:
        return self * -1.0

    def __truediv__(self, other: Register | float) -> Register:
        return self * other**-1.0

    def __rtruediv__(self, other: float) -> Register:
        return self**-1.0 * other

    def exp(self) -> Register:
        return self.tape.append_instruction(EXP, self.register)

    def expm1(self) -> Register:
        return self.tape.append_instruction(EXPM1, self.register)

    __radd__, __rmul__ = __add__, __mul__
