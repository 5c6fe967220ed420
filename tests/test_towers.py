"""Qwen's vision towers in batches and with faster parts, against each image in the model's own forward pass."""

import copy
from itertools import pairwise

import pytest
import torch
from test_images import build
from tiny_images import text_with
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForImageTextToText

from grpokit_checkpointing import enable_checkpointing
from grpokit_models import WRAPPERS, stock_inputs, tiny_config
from grpokit_models.images import varlen_tower
from grpokit_packing import pack, packed_attention, unsupported_reason

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QWENS = [name for name, wrapper in WRAPPERS.items() if wrapper.images and wrapper.images.varlen_tower]
every_qwen = pytest.mark.parametrize(
    "name",
    [name if name in ("qwen3_vl", "qwen2_5_vl") else pytest.param(name, marks=pytest.mark.slow) for name in QWENS],
)


@pytest.fixture
def attended(monkeypatch, kernels):
    """The faster parts run on any device, and note how many images or windows attend, and in which type."""

    def twin(query, key, value, starts, scale):
        calls.append((len(starts) - 1, query.dtype))
        parts = [[one[a:b].transpose(0, 1) for one in (query, key, value)] for a, b in pairwise(starts.tolist())]
        return torch.cat([scaled_dot_product_attention(*part, scale=scale).transpose(0, 1) for part in parts])

    calls = []
    monkeypatch.setattr(varlen_tower, "_has_kernels", lambda _: True)
    monkeypatch.setattr(varlen_tower, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(varlen_tower, "_attend", twin)
    return calls


def sample(model):
    """Enough text that all images fit one batch."""
    texts = [text_with(model, 0), text_with(model, 1, 4), text_with(model, 2)]
    rows = torch.randint(3, 30, (len(texts), 5 * len(texts[1].token_ids)), generator=torch.Generator().manual_seed(0))
    return texts, rows.tolist()


def with_gradient(model, logprobs):
    model.zero_grad()
    logprobs.sum().backward()
    gradients = [weight.grad.flatten() for weight in model.model.visual.parameters()]
    return logprobs.detach().double().cpu(), torch.cat(gradients).double().cpu()


def stock(model, texts, rows, dtype=None):
    found = []
    for images, row in zip(texts, rows, strict=True):
        ids = torch.tensor([[*images.token_ids, *row[:-1]]], device=model.device)
        with stock_inputs(model, ids, [((0, images),)]) as inputs, torch.autocast(ids.device.type, dtype, bool(dtype)):
            logits = model(**inputs, use_cache=False).logits[0, -len(row) :]
        found.append(logits.double().log_softmax(-1)[range(len(row)), row])
    return with_gradient(model, torch.cat(found))


def packed(model, texts, rows, dtype=None):
    [batch] = pack([one.token_ids for one in texts], [[row] for row in rows], images=[[((0, one),)] for one in texts])
    batch = batch.to(model.device)
    with packed_attention(model):
        with torch.autocast(model.device.type, dtype, bool(dtype)):
            logits = model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0]
        return with_gradient(model, logits.double().log_softmax(-1).gather(1, batch.target_ids[:, None])[:, 0])


def errors(found, expected):
    return [float((one - other).norm() / other.norm()) for one, other in zip(found, expected, strict=True)]


def assert_as_close_as_stock(model, texts, rows, dtype=None, slack=4):
    """To fp64. In fp32 the errors are few roundings, and their ratio varies more."""
    exact = stock(copy.deepcopy(model).to("cpu", torch.float64), texts, rows)
    ours, eager = (errors(run(model, texts, rows, dtype), exact) for run in (packed, stock))
    assert all(one < slack * other for one, other in zip(ours, eager, strict=True)), (ours, eager)


@every_qwen
def test_a_trained_tower_takes_its_images_in_one_batch(name):
    model, calls = build(name), []
    texts, rows = sample(model)
    assert_as_close_as_stock(model, texts, rows)
    model.model.visual.register_forward_pre_hook(lambda *_: calls.append(1))
    packed(model, texts, rows)
    assert len(calls) == 2
    packed(model, texts, [row[:2] for row in rows])
    assert len(calls) == 2 + 6, "with little text, the language model leaves no room for a batch"


@every_qwen
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_faster_parts_around_a_twin_of_flash_attention(name, checkpointed, attended, monkeypatch):
    model = wider(name).to(DEVICE)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    texts, rows = sample(model)
    if checkpointed:
        enable_checkpointing(model)
    assert_as_close_as_stock(model, texts, rows)
    assert min(count for count, _ in attended) >= 4
    assert not any("forward" in vars(block.attn) for block in model.model.visual.blocks)


def test_a_four_bit_tower_with_fp32_norms_attends_in_the_autocast_type(attended, in_four_bits):
    model, _ = in_four_bits(build("qwen2_5_vl").to(DEVICE))
    images = text_with(model, 0)
    [batch] = pack([images.token_ids], [[[5, 6]]], images=[[((0, images),)]])
    with packed_attention(model), torch.autocast(DEVICE, torch.float16):
        assert model(**batch.to(DEVICE).model_inputs()).logits.isfinite().all()
    assert {dtype for _, dtype in attended} == {torch.float16}


@pytest.mark.usefixtures("attended")
def test_text_is_packed_once_the_tower_is_deleted():
    model = build("qwen3_vl")
    del model.model.visual
    assert unsupported_reason(model) is None


def wider(name):
    """Three heads of 24 channels, neither of which is a power of two."""
    config = tiny_config(name)
    vision = config.vision_config
    vision.num_heads, vision.depth = 3, 2
    setattr(vision, "embed_dim" if name == "qwen2_vl" else "hidden_size", 72)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
def test_bf16_error_is_no_worse_than_eager_autocasts(name, weights, monkeypatch):
    model, attend, attended = wider(name).bfloat16().to("cuda", weights), varlen_tower._attend, []
    monkeypatch.setattr(varlen_tower, "_attend", lambda *arguments: attended.append(1) or attend(*arguments))
    assert_as_close_as_stock(model, *sample(model), torch.bfloat16, slack=1.5)
    assert attended
