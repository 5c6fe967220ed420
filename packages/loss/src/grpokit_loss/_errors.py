"""The checks of arguments that several modules make."""

import math
from collections.abc import Collection
from numbers import Real

from torch import Tensor


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}.")


def check_number(name: str, value: float, *, zero: bool = False) -> None:
    """Require a finite number above zero, or from zero up with `zero`."""
    wanted = f"Use a finite number {'of 0 or more' if zero else 'above 0'}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number. {wanted}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name}={value!r} is out of range. {wanted}")


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name}={value!r} is not valid. Use a whole number of {minimum} or more.")


def check_vector(name: str, value: Tensor, size: int, each: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor with one value for each {each}.")
    if value.shape != (size,):
        raise ValueError(f"{name} has shape {list(value.shape)}. Pass [{size}]: one value for each {each}.")
