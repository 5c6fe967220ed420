"""Matmuls that unpack 4-bit weights, compiled on a GPU and interpreted elsewhere."""

import pytest
import torch
from tiny_models import DEVICE

from grpokit_models import FourBit, Linear, Lora

pytestmark = pytest.mark.usefixtures("kernels")
functional = pytest.importorskip("bitsandbytes.functional")

HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def quantised(outputs, inputs, dtype, **options):
    """Blocks differ widely in their scales, so that a wrong one shows."""
    scales = torch.randn(outputs * inputs // 16, 1, device=DEVICE).exp()
    dense = (torch.randn(len(scales), 16, device=DEVICE) * scales / (3 * inputs**0.5)).view(outputs, inputs)
    return FourBit(*functional.quantize_4bit(dense.to(dtype), **{"quant_type": "nf4"} | options), dtype)


@pytest.fixture
def projection(monkeypatch):
    from grpokit_generation.kernels import projection

    torch.manual_seed(0)
    monkeypatch.setattr(projection.four_bit, "_is_worthwhile", lambda _: True)
    monkeypatch.setattr(FourBit, "project", lambda *_: pytest.fail("bitsandbytes did the matmul"))
    return projection


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("options", [{}, {"quant_type": "fp4"}, {"quant_storage": torch.bfloat16}])
def test_the_weights_are_those_of_bitsandbytes_to_the_bit(projection, dtype, nested, options):
    weight = quantised(130, 192, dtype, compress_statistics=nested, **options)
    found = projection.project(torch.eye(192, device=DEVICE, dtype=dtype), [Linear(weight)]).sum(0)
    assert torch.equal(found.T, weight.to(dtype).float())


@pytest.mark.parametrize(("dtype", "rank"), [(torch.float16, 0), (torch.float32, 5)])
@pytest.mark.parametrize(
    ("rows", "depth", "sizes"), [(1, 64, (5,)), (19, 320, (70, 24, 24)), (131, 128, (65, 3)), (3, 1216, (9, 8))]
)
def test_matmuls_on_awkward_shapes(projection, dtype, rank, rows, depth, sizes):
    def random(*shape):
        return torch.randn(shape, device=DEVICE).div(shape[-1] ** 0.5).to(dtype)

    x, linears, exact = random(rows, depth) * depth**0.5, [], []
    for index, size in enumerate((*sizes, sizes[0])):
        adapter = Lora(random(rank, depth), random(size, rank), 0.7) if rank and index != 1 else None
        linears.append(Linear(quantised(size, depth, dtype, compress_statistics=index == 1), None, adapter))
        change = 0.7 * adapter.up.double() @ adapter.down.double() if adapter else 0
        exact.append(x.double() @ (linears[-1].weight.to(dtype).double() + change).T)
    biased = [linear._replace(bias=random(len(linear.weight))) for linear in linears[:-1]]
    expected = torch.cat(exact[:-1], 1) + torch.cat([linear.bias for linear in biased])
    torch.testing.assert_close(projection.project(x, biased).sum(0), expected.float())
    gated = torch.nn.functional.silu(exact[0]) * exact[-1]
    torch.testing.assert_close(projection.project_gated(x, linears[0], linears[-1], "silu"), gated.to(dtype))


@pytest.mark.filterwarnings("ignore:inner dimension")
@pytest.mark.parametrize(
    ("depth", "other"), [(96, {}), (128, {"blocksize": 128}), (128, {"quant_type": "fp4"}), (128, None)]
)
def test_other_formats_and_mixtures_of_formats_go_to_bitsandbytes(depth, other):
    from grpokit_generation.kernels.projection import project

    torch.manual_seed(0)
    first, second = quantised(8, depth, torch.float32), quantised(8, depth, torch.float32, **other or {})
    x = torch.randn(3, depth, device=DEVICE)
    dense = [weight.to(torch.float32) for weight in (first, second)]
    found = project(x, [Linear(first), Linear(dense[1] if other is None else second)])
    torch.testing.assert_close(found.sum(0), x @ torch.cat(dense).T)
