"""The trial of Triton, on a mocked GPU."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch

from grpokit_models import triton_trial

harness = pytest.importorskip("triton_harness")


@pytest.fixture
def ask(monkeypatch, tmp_path):
    """Ask about an H100 whose launches are recorded, on a machine with a compiler and a cache."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(triton_trial, "_launch", Mock())
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton_trial, "_warn_once", cache(triton_trial._warn_once.__wrapped__))
    monkeypatch.setattr(triton_trial, "_trial", cache(triton_trial._trial.__wrapped__))
    reason = cache(triton_trial.reason_against_triton.__wrapped__)
    return lambda device="cuda", *least: reason(torch.device(device), *least)


def test_the_trial_runs_once_and_leaves_nothing_behind(ask, tmp_path):
    assert (ask(), ask(), triton_trial._launch.call_count) == (None, None, 1)
    assert (ask("cuda", (7, 5)), triton_trial._launch.call_count) == (None, 1)
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.filterwarnings("error")
def test_an_old_gpu_gives_a_reason_without_a_trial_or_a_warning(ask, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "this GPU has 7.5" in ask()
    assert not triton_trial._launch.called


@pytest.mark.parametrize(
    ("obstacle", "fix"),
    [
        ("no-compiler", "Install gcc"),
        ("failing-compiler", "Python's headers"),
        ("unwritable-cache", "Set TRITON_CACHE"),
    ],
)
def test_what_can_be_mended_is_said_once_with_its_fix(ask, monkeypatch, tmp_path, obstacle, fix):
    if obstacle == "no-compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))
    if obstacle == "failing-compiler":
        triton_trial._launch.side_effect = RuntimeError("gcc failed")
    if obstacle == "unwritable-cache":
        (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match=fix) as said:
        reasons = ask(), ask(), ask("cuda:0")
    assert len(said) == 1
    assert all(harness.OBSTACLES[obstacle] in reason for reason in reasons)
