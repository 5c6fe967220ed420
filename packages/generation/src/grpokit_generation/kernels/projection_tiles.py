"""How a step's matmul is divided among programs. The choices for a roomy GPU come from sweeps on Hopper."""

from functools import cache
from typing import NamedTuple

from grpokit_generation.kernels.gpu import Gpu

FOUR_BIT_BLOCK = 64  # weights that share a scale
_MIN_SPLIT_DEPTH = 512
_MOST_SPLITS = 8
_MOST_FOUR_BIT_SPLITS = 10
_SMALL_WEIGHT = 2**22  # entries
_ENOUGH_BUSY = 0.65  # of the SMs, which can then use all the memory's bandwidth
_GATED_BLOCKS = ((16, 0), (32, 0), (32, 16), (64, 0), (64, 8), (64, 16), (64, 32))


class Tiles(NamedTuple):
    rows: int
    outputs: int
    more_outputs: int  # Blocks are powers of two, and a second one lets the tiles match the number of SMs.
    inputs: int
    splits: int  # of the inputs, so that a narrow matmul still fills the GPU
    transposed: bool  # Tensor cores want 64 on the left side, which few rows cannot give.
    warps: int
    stages: int


@cache
def choose_tiles(rows: int, outputs: int, depth: int, gated: bool, rank: int, itemsize: int, gpu: Gpu) -> Tiles:
    """About one program for each SM, with as deep a pipeline as shared memory holds."""
    # Below 64 rows an adapter's own matmul would take older instructions, for which the large one then waits.
    least_rows = 64 if rank and gpu.roomy and itemsize == 2 else 16
    most_rows = 128 if gated or (depth > 2048 and not gpu.roomy) else 64
    block_rows = max(least_rows, min(most_rows, power_of_two(rows)))
    row_blocks = ceil_div(rows, block_rows)
    room = gpu.shared_bytes
    if not gpu.roomy:
        splits = 1 if gated else _splits(row_blocks * ceil_div(outputs, 64), depth, gpu.sms)
        # With fewer warps or wider tiles, registers would spill.
        warps = 8 if (gated and block_rows > 16) or block_rows * rank > 2048 else 4
        width = 32 if gated and rank > 32 else 64
        tiles = Tiles(block_rows, width, 0, 128 // itemsize, splits, not rank, warps, 4 if block_rows < 64 else 3)
    elif gated:
        tiles = _gated_tiles(block_rows, row_blocks, outputs, rank, itemsize, gpu)
    else:
        tiles, room = _plain_tiles(block_rows, row_blocks, outputs, depth, itemsize, gpu)
    return _fit_shared_memory(tiles, gated, rank, itemsize, room)


@cache
def choose_four_bit_tiles(rows: int, outputs: int, depth: int, rank: int, gpu: Gpu) -> Tiles:
    """Unpacking takes longer than reading, so every SM needs several programs, and as much work as the others."""
    block_rows = max(16, min(128 if rank <= 16 else 64, power_of_two(rows)))
    inputs = 128 if block_rows <= 32 and rank <= 16 else FOUR_BIT_BLOCK
    tiles = Tiles(block_rows, 64, 0, inputs, 1, block_rows < 128, 4, 3)
    blocks, steps = ceil_div(rows, tiles.rows) * ceil_div(outputs, tiles.outputs), ceil_div(depth, tiles.inputs)

    def cost(splits: int) -> int:
        at_once = max(3, ceil_div(blocks * splits, gpu.sms))  # Fewer leave an SM waiting.
        return at_once * (ceil_div(steps, splits) + 1)  # A program's start and end cost about a step.

    return tiles._replace(splits=min(range(1, _MOST_FOUR_BIT_SPLITS + 1), key=cost))


def _splits(blocks: int, depth: int, programs: int) -> int:
    return max(1, min(_MOST_SPLITS, depth // _MIN_SPLIT_DEPTH, programs // blocks))


def _plain_tiles(rows: int, row_blocks: int, outputs: int, depth: int, itemsize: int, gpu: Gpu) -> tuple[Tiles, int]:
    """And the shared memory of one program, which is half an SM's where two must run at once."""
    is_small = outputs * depth <= _SMALL_WEIGHT
    width = 128 if row_blocks > (2 if is_small else 1) else 64
    blocks = row_blocks * ceil_div(outputs, width)
    splits = _splits(blocks, depth, gpu.sms)
    if rows < 64:
        return Tiles(rows, width, 0, 256 // itemsize, splits, True, 4, 6 if depth > 2048 else 4), gpu.shared_bytes
    if blocks * splits < _ENOUGH_BUSY * gpu.sms:
        splits = _splits(blocks, depth, 2 * gpu.sms)
    are_paired = blocks * splits > gpu.sms
    inputs = 256 if width == 64 and not (are_paired or is_small) else 128
    room = gpu.shared_bytes // 2 if are_paired else gpu.shared_bytes
    return Tiles(rows, width, 0, inputs // itemsize, splits, False, 4, 7 if width == 128 else 5), room


def _gated_tiles(rows: int, row_blocks: int, outputs: int, rank: int, itemsize: int, gpu: Gpu) -> Tiles:
    """A gated matmul cannot split its inputs, so only the tiles' width can match it to the number of SMs."""
    if rows < 64:
        if not rank and gpu.sms // 2 < ceil_div(outputs, 64) <= gpu.sms:
            return Tiles(rows, 64, 0, 256 // itemsize, 1, True, 8, 4)
        return Tiles(rows, 32, 0, 128 // itemsize, 1, True, 4, 4)  # Several of these share an SM.

    def cost(blocks: tuple[int, int]) -> int:
        waves = ceil_div(row_blocks * ceil_div(outputs, sum(blocks)), gpu.sms)
        return waves * (2 * sum(blocks) + rows)

    block, more = min(_GATED_BLOCKS, key=cost)
    warps = 8 if more * rank > 1024 else rows // 16  # Four would spill registers.
    tiles = Tiles(rows, block, more, 256 // itemsize, 1, False, warps, 4)
    is_narrowed = _fit_shared_memory(tiles, True, rank, itemsize, gpu.shared_bytes).inputs < tiles.inputs
    return tiles._replace(stages=5) if is_narrowed else tiles


def _fit_shared_memory(tiles: Tiles, gated: bool, rank: int, itemsize: int, room: int) -> Tiles:
    """Narrow the tiles until three stages fit, and take no more stages than do."""
    outputs = (tiles.outputs + tiles.more_outputs) * (1 + gated)
    lines = tiles.rows + outputs + rank * (1 + gated)
    room -= outputs * rank * itemsize  # The adapters' second weights wait there through the loop.
    while (fitting := room // (lines * tiles.inputs * itemsize)) < 3:
        tiles = tiles._replace(inputs=tiles.inputs // 2)
    return tiles._replace(stages=min(tiles.stages, fitting))


# Triton's own versions of these two take microseconds a call.
def ceil_div(whole: int, part: int) -> int:
    return -(-whole // part)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
