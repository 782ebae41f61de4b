"""JAX's elementwise primitives, on a register of float32 values or of booleans."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from .language import FLOAT, INT32, Value, builder, fma, intrinsic, select, vector

__all__ = ["OPERATIONS", "REDUCTIONS"]

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # a sum with this has its nearest integer in its last bits
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)]
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)


def _maximum(a: Value, b: Value) -> Value:
    return select((a > b) | (a != a), a, b)


def _minimum(a: Value, b: Value) -> Value:
    return select((a < b) | (a != a), a, b)


def _polynomial(x: Value, coefficients: Any) -> Value:
    return functools.reduce(lambda higher, coefficient: fma(higher, x, coefficient), reversed(coefficients))


def _exp(x: Value) -> Value:
    """As 2**n * exp(rest). The power has two factors, so that it overflows and underflows when the result does."""
    x = select(x < -104, -104, select(x > 89, 89, x))
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n, exponent = shifted - _ROUNDER, shifted.bitcast(INT32) - vector(_ROUNDER).bitcast(INT32)
    rest = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    first, second = ((part + 127 << 23).bitcast(FLOAT) for part in (exponent >> 1, exponent - (exponent >> 1)))
    return _polynomial(rest, [1 / math.factorial(k) for k in range(8)]) * first * second


def _tanh(x: Value) -> Value:
    size = intrinsic("fabs", x)
    far = intrinsic("copysign", 1 - 2 / (_exp(2 * size) + 1), x)
    return select(size < 0.35, x * _polynomial(x * x, _TANH_SERIES), far)  # near 0, that difference would cancel


def _erfc(x: Value) -> Value:
    t = 2 / (2 + intrinsic("fabs", x))
    tail = _exp(-x * x) * t * _polynomial(2 * t - 1, _erfc_series())
    return select(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_series() -> list[float]:
    """For what is left of erfc without its factors exp(-x²) and t, which is smooth up to where it underflows."""
    x = 2 / (t := np.linspace(1 / 6, 1, 99)) - 2
    return np.polynomial.polynomial.polyfit(2 * t - 1, np.vectorize(math.erfc)(x) * np.exp(x * x) / t, 10).tolist()


def _erf(x: Value) -> Value:
    return select(intrinsic("fabs", x) < 0.5, x * _polynomial(x * x, _ERF_SERIES), 1 - _erfc(x))


def _integer_pow(x: Value, *, y: int) -> Value:
    if y <= 1:
        return 1 / _integer_pow(x, y=-y) if y < 0 else x if y else vector(1)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _convert(x: Value, *, new_dtype: str) -> Value:
    if x.is_float == (new_dtype != "bool"):
        return x
    return x != 0 if x.is_float else Value(builder().uitofp(x.llvm, ir.VectorType(FLOAT, len(x))))


def _same(x: Value) -> Value:
    return x


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("broadcast_in_dim", "copy", "stop_gradient"), _same),
    "add_any": operator.add,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": _maximum,
    "min": _minimum,
    "abs": lambda x: intrinsic("fabs", x),
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _integer_pow,
    "exp": _exp,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "select_n": lambda which, if_false, if_true: select(which, if_true, if_false),
    "convert_element_type": _convert,
}


class Reduction(NamedTuple):
    neutral: float
    combine: Callable[[Value, Value], Value]


REDUCTIONS = {"sum": Reduction(0.0, operator.add), "max": Reduction(-math.inf, _maximum)}
