"""The type of the timer that the trainer hands to its stages."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Span = Callable[[str], AbstractContextManager[Any]]
