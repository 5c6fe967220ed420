"""The launch options with which a step's attention fits a GPU's shared memory and registers."""

from grpokit_generation.kernels.gpu import Gpu
from grpokit_generation.kernels.projection_tiles import power_of_two
from grpokit_generation.pages import PAGE

_LEAST_KEYS = 16
_KEY_BYTES_A_WARP = 2**12
FEWEST_WIDE_QUERIES = 2


def lines_for(group: int, queries: int) -> int:
    """Of a program's block, which holds `group` query heads of each of `queries` tokens."""
    return max(16, power_of_two(group * queries))


def fits_without_tensor_cores(group: int, dim: int, itemsize: int, gpu: Gpu) -> bool:
    """For `group` query heads to a key head. Shared memory then holds the queries in fp32, the keys and the values."""
    lines = lines_for(group, FEWEST_WIDE_QUERIES)
    return power_of_two(dim) * (4 * lines + 2 * _LEAST_KEYS * itemsize) <= gpu.shared_bytes


def attention_tiles(lines: int, dim: int, itemsize: int, gpu: Gpu) -> dict[str, int]:
    """For programs that serve `lines` query heads of `dim` channels."""
    if not gpu.tensor_cores:  # More keys or fewer warps would spill registers, and such a GPU has no pipelined loads.
        return {"KEYS": _LEAST_KEYS, "num_warps": 8, "num_stages": 1}

    def fits(keys: int, in_flight: int) -> bool:
        """Shared memory holds tiles of keys and of values, the queries and their weights."""
        return itemsize * (2 * in_flight * keys * dim + lines * (dim + keys)) + 1024 <= gpu.shared_bytes

    warps = 8 if dim >= 256 and lines * dim > 4096 else 4
    keys = min(PAGE, max(_LEAST_KEYS, warps * _KEY_BYTES_A_WARP // (dim * itemsize)))
    while keys > _LEAST_KEYS and not fits(keys, 2):
        keys //= 2
    in_flight = 2 if fits(keys, 2) else 1
    # Triton gives half of the stages to the page table.
    return {"KEYS": keys, "num_warps": warps, "num_stages": 2 * in_flight + 1}
