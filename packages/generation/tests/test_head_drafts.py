"""A multi-token head drafts what its definition gives on the whole text, and changes no token."""

import copy
from dataclasses import replace

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, VOCAB, assert_logprobs, build, token_ids, with_lora
from transformers import AutoModel

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.head_drafts import HeadDrafts
from grpokit_generation.rows import CONTEXT, Field
from grpokit_generation.speculation import StepCost
from grpokit_models import MultiTokenHead, UnsupportedError, without_failing_fla

CONFIG = SamplingConfig(max_new_tokens=21, temperature=0.8)


class Published(torch.nn.Module):
    """With the tensors of a checkpoint's head, and computed from stock modules without a cache."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config.get_text_config())
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body, width = AutoModel.from_config(config), config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(self.body.norm) for _ in range(2))
        for weight in self.parameters():
            weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
        self.to(model.device, model.dtype).eval()

    def forward(self, following, hidden):
        joint = torch.cat([self.pre_fc_norm_embedding(following), self.pre_fc_norm_hidden(hidden)], -1)
        return self.body(inputs_embeds=self.fc(joint), use_cache=False).last_hidden_state

    def tensors(self):
        own = {name.removeprefix("body."): tensor for name, tensor in self.state_dict().items()}
        return {f"mtp.{name}": tensor.clone() for name, tensor in own.items() if name != "embed_tokens.weight"}


@torch.no_grad()
def greedy_drafts(model, published, text, count):
    ids = torch.tensor([text], device=model.device)
    hidden = model.get_decoder()(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
    for _ in range(count):
        latest = published(model.get_input_embeddings()(ids[:, 1:]), hidden)[:, -1:]
        ids = torch.cat([ids, model.lm_head(latest).argmax(-1)], 1)
        hidden = torch.cat([hidden, latest], 1)
    return ids[0, -count:].tolist()


def sampler_with_head(model, config, published=None, **options):
    head = MultiTokenHead(model.config, (published or Published(model)).tensors())
    sampler = Sampler(model, config, multi_token_head=head, **options)
    assert sampler.drafts_with_head
    return sampler


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_moe_text", "qwen3_next"))]
)
def test_the_drafts_are_those_of_the_head_on_the_whole_text(family, monkeypatch):
    model, prompt, found = build(family, DEVICE), PROMPTS[0], []
    published, draft = Published(model), HeadDrafts.draft
    sampler = sampler_with_head(model, SamplingConfig(max_new_tokens=10, top_k=1), published, draft_tokens=3)
    table = sampler._engine.table

    def recorded(self, layout, count):
        draft(self, layout, count)
        slot = int(layout[0, 0])
        if 0 < (length := int(table[Field.COUNT][slot])) <= 7:
            found.append((length, table.text[slot, CONTEXT + length :][:3].tolist()))

    monkeypatch.setattr(HeadDrafts, "draft", recorded)
    monkeypatch.setattr(sampler._engine, "graphs", None)
    [[row]] = sampler.sample([prompt], 1, seeds=[0])
    assert len(found) >= 4
    with without_failing_fla(model).active():
        for length, drafts in found:
            assert drafts == greedy_drafts(model, published, [*prompt, *row.token_ids[:length]], 3)


def forgetful(dtype=torch.float32, **sizes):
    """A model whose next token depends almost only on its last, and a head that knows how."""
    model = build("qwen3_5_text", DEVICE, dtype, **sizes)
    published, width = Published(model), model.config.hidden_size
    with torch.no_grad():
        for name, weight in (*model.named_parameters(), *published.named_parameters()):
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                weight *= 0.001
        published.fc.weight.copy_(torch.eye(width, 2 * width))
        published.pre_fc_norm_embedding.weight.zero_()
        published.body.norm.weight.zero_()
    return model, published


def respond(rows):
    return {key: [3, 60, 3] for key, row in rows.items() if len(row.token_ids) < 45}


@pytest.mark.parametrize(
    ("options", "limits", "turns"),
    [
        ({}, {"draft_tokens": 3}, None),
        ({"top_p": 0.9, "repetition_penalty": 1.3}, {"draft_tokens": 2, "max_rows": 3}, None),
        ({"stop_token_ids": range(94, VOCAB), "max_new_tokens": 60}, {"draft_tokens": 3}, respond),
    ],
)
def test_a_good_head_saves_most_passes_and_changes_no_token(options, limits, turns):
    (model, published), config = forgetful(), replace(CONFIG, **options)
    plain = Sampler(model, config, draft_tokens=0).sample(PROMPTS, 2, seeds=SEEDS, respond=turns)
    sampler = sampler_with_head(model, config, published, **limits)
    first = sampler.sample(PROMPTS, 2, seeds=SEEDS, respond=turns), sampler.stats
    assert token_ids(first[0]) == token_ids(plain)
    assert sampler.stats.tokens_per_pass > 2
    assert (sampler.sample(PROMPTS, 2, seeds=SEEDS, respond=turns), sampler.stats) == first


@pytest.mark.slow
def test_a_bad_head_beside_adapters_and_recorded_routes_changes_no_token():
    base = build("qwen3_5_moe_text", DEVICE)
    published, model = Published(base), with_lora(base, target_modules=["q_proj", "in_proj_qkv"])
    plain = Sampler(model, CONFIG, draft_tokens=0, record_routes=True).sample(PROMPTS, 2, seeds=SEEDS)
    sampler = sampler_with_head(model, CONFIG, published, draft_tokens=3, record_routes=True)
    drafted = sampler.sample(PROMPTS, 2, seeds=SEEDS)
    assert token_ids(drafted) == token_ids(plain)
    assert (drafted[0][0].routes.completion == plain[0][0].routes.completion).all()
    with without_failing_fla(model).active():
        assert_logprobs(model, PROMPTS, drafted, CONFIG.temperature)


@pytest.mark.slow
def test_the_kernels_draft_as_their_twins(kernels, monkeypatch):
    (model, published), config, found = forgetful(), replace(CONFIG, max_new_tokens=9), []
    for with_kernels in (False, True):
        monkeypatch.setattr(engine, "kernels_serve", lambda *_, answer=with_kernels: answer)
        sampler = sampler_with_head(model, config, published, draft_tokens=3)
        found.append(token_ids(sampler.sample(PROMPTS[:1], 1, seeds=[0])))
        assert sampler._engine.head_drafts._decoder.fused == with_kernels
        assert sampler.stats.tokens_per_pass > 2
    assert found[0] == found[1]


@pytest.mark.parametrize(("per_draft", "pays"), [(100, True), (1000, False)])
def test_a_good_head_drafts_by_default_unless_its_passes_cost_too_much(monkeypatch, per_draft, pays):
    cost = StepCost(fixed=450, per_token=0.25, per_cached_token=0, wide=78, per_draft=per_draft)
    monkeypatch.setattr("grpokit_generation.sampler.step_cost", lambda _: cost)
    model, published = forgetful()
    sampler = sampler_with_head(model, replace(CONFIG, max_new_tokens=60), published)
    sampler.sample(PROMPTS, 4, seeds=SEEDS)
    assert (sampler.stats.tokens_per_pass > 1.3) == pays, sampler.stats


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Decoding runs")
@pytest.mark.parametrize("pays", [True, False])
def test_a_gpu_drafts_by_default_only_with_a_head_that_pays(pays):
    model, published = forgetful(torch.bfloat16, num_hidden_layers=24, layer_types=["full_attention"] * 24)
    if not pays:
        published.fc.weight.data.neg_()
    sampler = sampler_with_head(model, SamplingConfig(max_new_tokens=100), published)
    sampler.sample(PROMPTS, 4, seeds=SEEDS)
    assert sampler.no_graphs_reason is None
    assert (sampler.stats.tokens_per_pass > 1.3) == pays, sampler.stats


def test_experts_that_are_stored_one_by_one_give_the_same_head():
    model = build("qwen3_next")
    stacked = Published(model).tensors()
    apart, owner = dict(stacked), "mtp.layers.0.mlp.experts"
    parts = *apart.pop(f"{owner}.gate_up_proj").chunk(2, 1), apart.pop(f"{owner}.down_proj")
    for name, weights in zip(("gate", "up", "down"), parts, strict=True):
        apart |= {f"{owner}.{number}.{name}_proj.weight": weight for number, weight in enumerate(weights)}
    torch.testing.assert_close(*(MultiTokenHead(model.config, tensors).state_dict() for tensors in (apart, stacked)))


def test_a_head_that_does_not_fit_is_refused_with_the_reason():
    model = build("qwen3_5_text")
    tensors = Published(model).tensors()
    with pytest.raises(UnsupportedError, match="known for 'llama'"):
        MultiTokenHead(build().config, tensors)
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp"):
        MultiTokenHead(model.config, tensors | {"mtp.layers.1.mlp.up_proj.weight": torch.ones(1)})
    with pytest.raises(UnsupportedError, match="pre_fc_norm_embedding"):
        MultiTokenHead(model.config, {})


def test_a_head_that_fails_costs_only_its_drafts():
    model = build("qwen3_5_text", DEVICE)
    head = MultiTokenHead(model.config, Published(model).tensors() | {"mtp.fc.weight": torch.ones(5, 128)})
    with pytest.warns(UserWarning, match="without the multi-token head"):
        sampler = Sampler(model, CONFIG, multi_token_head=head)
    assert sampler.fallback_reason is None
    assert not sampler.drafts_with_head
    with without_failing_fla(model).active():
        assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 1, seeds=SEEDS), CONFIG.temperature)
