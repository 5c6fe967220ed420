"""The parts of a step around the model's forward pass, as Triton kernels or as their torch twins."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from grpokit_generation import attention, drafts, recurrence, routers, steps
from grpokit_generation.cache import Cache
from grpokit_generation.interface import Backend
from grpokit_generation.routing import Gate
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step
from grpokit_models import Recurrence


class Operations(NamedTuple):
    are_kernels: bool
    draft: Callable[[RowTable, Tensor], None]  # Writes each row's drafts behind its text. Any guess is safe.
    locate: Callable[[RowTable, Tensor, bool], Step]
    attention: Callable[[Cache, RowTable, Step], Backend]
    recurrence: Callable[[Cache, RowTable, Step], Recurrence]
    gate: Gate
    draw: Callable[[RowTable, Step, Tensor], tuple[Tensor, Tensor]]
    advance: Callable[[RowTable, Step, Tensor], None]


def operations(with_kernels: bool) -> Operations:
    if not with_kernels:
        mixers = attention.StepAttention, recurrence.StepRecurrence
        return Operations(False, drafts.draft, steps.locate, *mixers, routers.gate, steps.draw_all, steps.advance)
    from grpokit_generation.kernels.attention import StepAttention
    from grpokit_generation.kernels.drafts import draft
    from grpokit_generation.kernels.recurrence import StepRecurrence
    from grpokit_generation.kernels.routers import gate
    from grpokit_generation.kernels.sampling import draw
    from grpokit_generation.kernels.steps import advance, locate

    return Operations(True, draft, locate, StepAttention, StepRecurrence, gate, draw, advance)
