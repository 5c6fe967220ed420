"""The calculator example, on a tiny model whose words are dictated."""

import functools
import runpy
import sys
from pathlib import Path

import pytest

import grpokit
from apps.trainer.tests.scripted import byte_tokenizer, call, dictate, model_for


def test_the_calculator_example_calls_its_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    model_for(tokenizer).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    dictate(monkeypatch, tokenizer, [[call("calculate", expression=text), "42"] for text in ("6 * 7", "exit()")])
    monkeypatch.setattr(grpokit, "GRPOConfig", functools.partial(grpokit.GRPOConfig, use_cpu=True, logging_steps=1))
    monkeypatch.setattr(sys, "argv", ["calculator_tool.py", "tiny", "1"])
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "calculator_tool.py"))

    log = example["trainer"].state.log_history[0]
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (1, 0.5)
    assert Path("grpokit-output/calculator/adapter_model.safetensors").exists()
    assert example["calculate"](" -(1 + 2) * 4 / 8 - 1") == -2.5
    with pytest.raises(ValueError, match="only numbers"):
        example["calculate"]("9 ** 9 ** 9")
    replies = [[{"role": role, "content": "6 times 700 is 4,200."}] for role in ("assistant", "assistant", "tool")]
    assert example["correct"](replies, [4200, 700, 4200]) == [1, 0, 0]
