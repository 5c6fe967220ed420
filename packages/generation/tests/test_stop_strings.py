"""A turn ends with the token that completes a stop string."""

from dataclasses import replace

import pytest
from tiny_models import DEVICE, PROMPTS, SEEDS, VOCAB, build, token_ids
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from grpokit_generation import Sampler, SamplingConfig
from grpokit_generation.completion import Transcript
from grpokit_generation.stops import Stops

PIECES = ["<s>", "▁", "▁Q", "Q", ":", ":▁a", "a", "</", "b", ">", ">.", "▁."]


def tokenizer_of(pieces):
    """Like Llama's: a leading space is dropped, and a run of single bytes is decoded as one."""
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=pieces[0])


def single_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.mark.parametrize(
    ("string", "prompt", "pieces", "length"),
    [
        ("</b>", ["a"], ["a", "</", "b", ">", "a"], 4),
        ("</b>", ["a"], ["</", "b", ">.", "a"], 3),  # The last token overhangs.
        ("</b>", ["</", "b"], [">", "a", ">"], None),  # The prompt does not count.
        (" Q:", ["a"], ["▁Q", ":▁a", "a"], 2),
        (" Q:", ["▁"], ["Q", ":", "a"], None),
        (" Q:", ["a"], ["a"] * 9 + ["▁", "Q", ":", "a"], 12),
        ("a .", ["a"], ["a", "▁.", "a"], 2),
        ("<s>", ["a"], ["a", "<s>", "a"], 2),
        ("\n", ["a"], ["a", *single_bytes("\n😀")], 2),
        ("é😀", ["a"], single_bytes("😀語😀語é😀語"), 20),
        ("😀", single_bytes("語"), single_bytes("😀語"), 4),
    ],
)
def test_where_a_string_ends_the_turn(string, prompt, pieces, length):
    tokenizer = tokenizer_of([*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))])
    stops = Stops(SamplingConfig(max_new_tokens=99, stop_strings=["unseen", string]), tokenizer)
    tokens = tokenizer.convert_tokens_to_ids(pieces)
    for at_once in (1, 3, len(tokens)):
        row = Transcript(tokenizer.convert_tokens_to_ids(prompt), 0, 99, stops)
        chunks = [tokens[start : start + at_once] for start in range(0, len(tokens), at_once)]
        ended = any(row.add_sampled(chunk, [0.0] * len(chunk)) for chunk in chunks)
        assert (row.tokens, ended) == (tokens[:length], length is not None)


# Each token is two letters, so a string of three always spans tokens.
LETTERS = tokenizer_of([first + second for first in "abcdefghij" for second in "abcdefghij"][:VOCAB])
STRINGS = [first + second + third for first in "abc" for second in "abcdefghij" for third in "ab"]
PLAIN = SamplingConfig(max_new_tokens=30, temperature=1.5, repetition_penalty=1.3)
PATHS = pytest.mark.parametrize(("cache", "draft_tokens"), [(None, 0), (None, 3), ("dynamic", 0)])


def stopping(model, cache, draft_tokens):
    config = replace(PLAIN, cache_implementation=cache, generation_kwargs={"stop_strings": STRINGS})
    sampler = Sampler(model, config, tokenizer=LETTERS, draft_tokens=draft_tokens)
    assert (sampler.fallback_reason is None) == (cache is None)
    return sampler


def has_string(tokens):
    return any(string in LETTERS.decode(tokens) for string in STRINGS)


@PATHS
def test_completions_are_the_free_ones_cut_short(cache, draft_tokens):
    model = build(device=DEVICE)
    free = sum(Sampler(model, PLAIN).sample(PROMPTS, 4, seeds=SEEDS), [])  # noqa: RUF017
    stopped = sum(stopping(model, cache, draft_tokens).sample(PROMPTS, 4, seeds=SEEDS), [])  # noqa: RUF017
    for whole, cut in zip(free, stopped, strict=True):
        length = next((end for end in range(1, 31) if has_string(whole.token_ids[:end])), None)
        assert (cut.token_ids, cut.finished) == (whole.token_ids[:length], length is not None)
        assert cut.sampler_logprobs == pytest.approx(whole.sampler_logprobs[:length], abs=2e-4)
    assert len({len(row.token_ids) for row in stopped}) > 5


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_a_later_turn_forgets_what_was_drawn_past_the_string(draft_tokens):
    def respond(rows):
        return {key: [0, 0] for key, row in rows.items() if len(row.token_ids) < 27}  # "aaaa" holds a string.

    model = build(device=DEVICE)
    engine = stopping(model, None, draft_tokens)
    engine._engine.burst, engine._engine.lag = 4, 1  # as on a GPU, where rows run on for a few steps
    ours, theirs = (
        sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=respond) for sampler in (engine, stopping(model, "dynamic", 0))
    )
    assert token_ids(ours) == token_ids(theirs)
    assert sum(not all(row.sampled) for group in ours for row in group) > 5


def test_bad_settings_name_the_cause():
    assert SamplingConfig(max_new_tokens=1, generation_kwargs={"stop_strings": "</a>"}).stop_strings == ("</a>",)
    with pytest.raises(ValueError, match="tokenizer=tokenizer"):
        Sampler(build(), replace(PLAIN, stop_strings=["a"]))
    with pytest.raises(ValueError, match="empty string"):
        replace(PLAIN, stop_strings=["a", ""])
    with pytest.raises(TypeError, match="list of strings"):
        replace(PLAIN, stop_strings=[5])
