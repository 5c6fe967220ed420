"""The row table's layout, as constants that kernels can read."""

import triton.language as tl

from grpokit_generation import config, pages, rows
from grpokit_generation.rows import Field

FED = tl.constexpr(Field.FED.value)
COUNT = tl.constexpr(Field.COUNT.value)
DONE = tl.constexpr(Field.DONE.value)
SHARED = tl.constexpr(Field.SHARED.value)
GROUP = tl.constexpr(Field.GROUP.value)
DRAFTED = tl.constexpr(Field.DRAFTED.value)
TRIES = tl.constexpr(Field.TRIES.value)
HITS = tl.constexpr(Field.HITS.value)
GUESSED = tl.constexpr(Field.GUESSED.value)
TOKENS = tl.constexpr(Field.TOKENS.value)
LOGPROBS = tl.constexpr(Field.LOGPROBS.value)

RECORD = tl.constexpr(rows.RECORD)
RECENT = tl.constexpr(rows.RECENT)
CONTEXT = tl.constexpr(rows.CONTEXT)
MAX_ROWS = tl.constexpr(rows.MAX_ROWS)
MAX_DRAFT = tl.constexpr(config.MAX_DRAFT)
PAGE = tl.constexpr(pages.PAGE)
