"""The routes that the sampler records. Forced on the plain model, they must give the sampled log-probs."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from test_stop_strings import LETTERS, STRINGS
from tiny_models import DEVICE, VOCAB, assert_logprobs, build, logprob_errors, token_ids, with_lora

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.routers import RoutePlaces
from grpokit_models import Gating, forced_routes, read_routers, recorded_routes

GENERATOR = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(VOCAB, (length,), generator=GENERATOR).tolist() for length in (70, 2, 1)]
SEEDS = [0, 1, 2]
CONFIG = SamplingConfig(max_new_tokens=24, temperature=1.5, stop_token_ids=range(90, VOCAB))
slow = pytest.mark.slow


@pytest.fixture
def erratic(monkeypatch):
    """Routers that choose at random once the probe is over, as rounding makes them do now and then."""
    generator = torch.Generator().manual_seed(0)

    def choose(gating, logits):
        return torch.rand(logits.shape, generator=generator).topk(gating.top_k).indices.to(logits.device)

    def sampler_for(model, config=CONFIG, *, bursts=True, **options):
        monkeypatch.setattr(engine, "kernels_serve", lambda *_: False)
        sampler = recording(model, config, **options)
        monkeypatch.setattr(Gating, "choose", choose)
        if bursts:  # as on a GPU
            vars(sampler._engine).update(has_kernels=True, burst=4, lag=1)
        return sampler

    return sampler_for


def recording(model, config=CONFIG, **options):
    sampler = Sampler(model, config, record_routes=True, **options)
    assert (sampler.fallback_reason, sampler.no_routes_reason) == (None, None)
    return sampler


def routes_of(one):
    return torch.from_numpy(np.concatenate([one.routes.prompt, one.routes.completion])).to(DEVICE)


@torch.no_grad()
def replayed_logprobs(model, routers, prompt, one, temperature):
    routes = routes_of(one)
    ids = torch.tensor([[*prompt, *one.token_ids]], device=DEVICE)
    with forced_routes(routers, routes):
        logits = model(input_ids=ids[:, : len(routes)], use_cache=False).logits[0, len(prompt) - 1 :]
    targets = ids[0, len(prompt) :][: len(logits), None]
    return (logits.double() / temperature).log_softmax(-1).gather(1, targets)[:, 0].cpu()


def assert_replays(model, groups, prompts=PROMPTS, temperature=CONFIG.temperature):
    routers = read_routers(model)
    for prompt, group in zip(prompts, groups, strict=True):
        for one in group:
            assert (len(one.routes.prompt), len(one.routes.completion)) == (len(prompt), len(one.token_ids))
            expected = replayed_logprobs(model, routers, prompt, one, temperature) * torch.tensor(one.sampled or 1)
            assert (torch.tensor(one.sampler_logprobs) - expected).abs().max() < 2e-4


def assert_own_routes(model, groups, prompts=PROMPTS):
    routers = read_routers(model)
    for prompt, group in zip(prompts, groups, strict=True):
        for one in group:
            with recorded_routes(routers) as passes, torch.no_grad():
                model(input_ids=torch.tensor([[*prompt, *one.token_ids]], device=DEVICE), use_cache=False)
            assert torch.equal(routes_of(one).sort().values, passes[0].sort().values)


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_moe", "granitemoe", "qwen3_next"),
        *(pytest.param(name, marks=slow) for name in ("qwen2_moe", "olmoe", "mixtral", "qwen3_5_moe")),
    ],
)
def test_routes_are_the_models_own_and_recording_changes_no_token(family):
    windowless = {"use_sliding_window": False, "layer_types": None} if family == "qwen2_moe" else {}
    model, config = build(family, DEVICE, **windowless), replace(CONFIG, max_new_tokens=10)
    groups = recording(model, config, max_rows=4).sample(PROMPTS, 3, seeds=SEEDS)
    assert_own_routes(model, groups)
    assert_logprobs(model, PROMPTS, groups, CONFIG.temperature)
    plain = Sampler(model, config).sample(PROMPTS, 3, seeds=SEEDS)
    assert token_ids(plain) == token_ids(groups)
    assert [one.finished for group in plain for one in group] == [one.finished for group in groups for one in group]
    assert {one.finished for group in groups for one in group} == {True, False}
    assert plain[0][0].routes is None


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_last_token_has_its_own_route(drafts):
    """It draws nothing, so no log-prob would show a wrong one."""
    model = build("qwen3_moe", DEVICE)
    sampler = recording(model, replace(CONFIG, stop_strings=STRINGS), tokenizer=LETTERS, draft_tokens=drafts)
    vars(sampler._engine).update(has_kernels=True, burst=4, lag=1)
    assert_own_routes(model, sampler.sample(PROMPTS, 4, seeds=SEEDS))


def test_a_group_shares_its_prompts_routes_also_when_pickled(erratic):
    model = build("qwen3_moe", DEVICE)
    groups = pickle.loads(pickle.dumps(erratic(model).sample(PROMPTS, 4, seeds=SEEDS)))
    assert [len({id(one.routes.prompt) for one in group}) for group in groups] == [1, 1, 1]
    assert groups[0][0].routes.completion.dtype == np.uint8
    assert_replays(model, groups)
    assert logprob_errors(model, PROMPTS, groups, CONFIG.temperature).max() > 0.1


@pytest.mark.parametrize("bursts", [True, False])
def test_rejected_drafts_and_reused_slots_leave_no_route_behind(erratic, monkeypatch, bursts):
    monkeypatch.setattr("grpokit_generation.scheduler.MAX_ROWS", 3)
    model, config = build("qwen3_moe", DEVICE), replace(CONFIG, temperature=4.0)
    sampler = erratic(model, config, bursts=bursts, draft_tokens=3, max_rows=3)
    assert_replays(model, sampler.sample(PROMPTS, 4, seeds=SEEDS), temperature=4.0)
    assert 1.1 < sampler.stats.tokens_per_pass < 3


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
@pytest.mark.parametrize("strings", [(), STRINGS])
def test_appended_tokens_have_routes(erratic, family, strings):
    """A member that appends nothing draws from its last token after all."""

    def respond(rows):
        return {key: [3, 60, 7][: key[1]] for key, row in rows.items() if len(row.token_ids) < 20}

    model = build(family, DEVICE)
    sampler = erratic(model, replace(CONFIG, stop_strings=strings), tokenizer=LETTERS, draft_tokens=2)
    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=respond)
    assert sum(not all(one.sampled) for group in groups for one in group) > 3
    assert_replays(model, groups)


def test_tokens_that_fill_a_completion_are_never_fed():
    def respond(rows):
        return {key: [3] * (24 - len(row.token_ids)) for key, row in rows.items()}

    [group] = recording(build("qwen3_moe", DEVICE)).sample(PROMPTS[:1], 3, seeds=[0], respond=respond)
    assert [len(one.routes.completion) for one in group] == [sum(one.sampled) for one in group] != [24] * 3


@pytest.mark.parametrize("family", ["olmoe", pytest.param("qwen3_next", marks=slow)])
def test_recomputed_rows_and_prompts_keep_their_routes(erratic, monkeypatch, family):
    monkeypatch.setattr("grpokit_generation.scheduler._HEADROOM", 1)
    model = build(family, DEVICE)
    sampler = erratic(model, replace(CONFIG, max_new_tokens=200, stop_token_ids=()))
    sampler.max_cache_bytes = int(2.2 * sampler.cache_bytes_for(70))
    groups = sampler.sample(PROMPTS[1::-1], 2, seeds=SEEDS[:2])
    assert sampler.stats.preemptions > 1
    assert_replays(model, groups, PROMPTS[1::-1])


def test_an_adapter_on_the_router_counts():
    model = with_lora(build("qwen3_moe", DEVICE), target_modules=["q_proj"], target_parameters=["gate.weight"])
    groups = recording(model).sample(PROMPTS, 2, seeds=SEEDS)
    assert_own_routes(model, groups)
    assert_logprobs(model, PROMPTS, groups, CONFIG.temperature)


def test_an_altered_router_runs_as_it_is_without_routes():
    model = build("qwen3_moe", DEVICE)
    earlier = recording(model)
    router = model.model.layers[1].mlp.gate
    router.forward = lambda hidden: type(router).forward(router, -hidden)
    later = Sampler(model, CONFIG, record_routes=True)
    assert later.fallback_reason is None
    assert "does not run transformers' own code" in later.no_routes_reason
    for sampler in (earlier, later):
        groups = sampler.sample(PROMPTS, 1, seeds=SEEDS)
        assert_logprobs(model, PROMPTS, groups, CONFIG.temperature)
        assert groups[0][0].routes is None
    assert "a router has changed" in earlier.fallback_reason


def test_a_dense_model_has_no_routes():
    sampler = Sampler(build("llama", DEVICE), CONFIG, record_routes=True)
    assert sampler.no_routes_reason == "the model has no experts"
    assert sampler.sample(PROMPTS[:1], 1, seeds=[0])[0][0].routes is None


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(("experts", "top_k", "renormalised"), [(60, 4, False), (512, 10, True), (3, 1, False)])
def test_the_kernel_matches_its_twin(experts, top_k, renormalised, records):
    gating, results = Gating(experts, top_k, renormalised, False, False), []
    for with_kernels, dtype in ((True, torch.float32), (False, torch.float64)):
        generator = torch.Generator().manual_seed(0)
        logits = (3 * torch.randn(5, experts, generator=generator)).to(DEVICE, dtype)
        table = torch.rand(9, 3, experts, generator=generator).topk(top_k).indices.to(DEVICE, gating.route_dtype)
        places, known, leaders = torch.tensor([[7, 0, 3, 4, 8], [0, 1, 0, 0, 1], [0, 1, 2, 2, 2]], device=DEVICE)
        routes = RoutePlaces(table, places, known.bool(), leaders) if records else None
        weights, indices = engine.operations(with_kernels).gate(gating, logits, routes, 1)
        results.append([weights.double(), indices, table])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)


@pytest.mark.usefixtures("kernels")
def test_broken_logits_give_nan_weights_for_experts_that_exist():
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5], device=DEVICE)
    weights, indices = engine.operations(True).gate(Gating(5, 3, True, False, False), logits, None, 0)
    assert weights.isnan().all()
    assert all(len(set(row) & set(range(5))) == 3 for row in indices.tolist())


@slow
@pytest.mark.usefixtures("kernels")
def test_a_rollout_on_the_kernels(monkeypatch):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    model = build("qwen3_moe", DEVICE, num_attention_heads=2, num_key_value_heads=1)
    config = replace(CONFIG, max_new_tokens=5, stop_token_ids=range(70, VOCAB))
    groups = recording(model, config, draft_tokens=1).sample(PROMPTS[1:], 2, seeds=SEEDS[1:])
    assert_own_routes(model, groups, PROMPTS[1:])
    assert_replays(model, groups, PROMPTS[1:])


@pytest.mark.gpu
def test_routes_from_graphs_in_bf16_replay_as_closely_as_the_models_own():
    """With drafts and appended tokens. The fp32 model takes the same routes, so only rounding is left."""
    sizes = {"hidden_size": 256, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
    sizes |= {"moe_intermediate_size": 64, "initializer_range": 0.08, "norm_topk_prob": True}
    model = build("qwen3_moe", DEVICE, torch.bfloat16, use_sliding_window=False, **sizes)
    exact = copy.deepcopy(model).float()
    sampler = recording(model, SamplingConfig(max_new_tokens=64, stop_token_ids=[5, 6]), draft_tokens=2)

    def respond(rows):
        return {key: [3, 60, 7] for key, row in rows.items() if len(row.token_ids) < 50}

    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=respond)
    assert sampler.no_graphs_reason is None, sampler.no_graphs_reason
    scorers = [(scorer, read_routers(scorer)) for scorer in (model, exact)]
    ours, stock = [], []
    for prompt, group in zip(PROMPTS, groups, strict=True):
        assert len({id(one.routes.prompt) for one in group}) == 1
        for one in group:
            assert len(one.routes.completion) == len(one.token_ids)
            own, expected = (replayed_logprobs(*scorer, prompt, one, 1.0) for scorer in scorers)
            ours.append((torch.tensor(one.sampler_logprobs) - expected)[torch.tensor(one.sampled)])
            stock.append((own - expected)[torch.tensor(one.sampled)])
    # Both errors are rounding noise of one size over some 500 tokens, and a wrong route would be many times larger.
    assert torch.cat(ours).norm() <= 1.25 * torch.cat(stock).norm()
