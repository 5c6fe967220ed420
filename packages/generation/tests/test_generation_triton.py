"""What this package asks of Triton, and what it does where Triton cannot run."""

from pathlib import Path

import pytest

import grpokit_generation

harness = pytest.importorskip("triton_harness")

SCRIPT = """
from tiny_models import PROMPTS, SEEDS, assert_logprobs, build
from grpokit_generation import Sampler, SamplingConfig

model = build(device="cuda")
for _ in range(2):
    sampler = Sampler(model, SamplingConfig(max_new_tokens=8))
    assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 2, seeds=SEEDS))
    assert (sampler.fallback_reason, sampler.captures) == (None, 0), sampler.fallback_reason
print(sampler.no_graphs_reason)
"""


def test_every_launch_fixes_fp_fusion():
    """Triton's default changes between releases, and the results' last bits with it."""
    settings = harness.fp_fusion_settings(grpokit_generation)
    assert set(settings.values()) == {"True"}, settings


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", [obstacle for obstacle in harness.OBSTACLES if obstacle != "t4"])
def test_the_engine_takes_torch_and_says_why(obstacle, tmp_path):
    harness.run_with_obstacle(obstacle, SCRIPT, Path(__file__).parent, tmp_path)
