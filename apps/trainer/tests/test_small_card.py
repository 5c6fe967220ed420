"""The notebook and the commands of the guide, on a tiny model."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from grpokit.cli import main

ROOT = Path(__file__).parents[3]
CELLS = json.loads((ROOT / "examples/small_card.ipynb").read_text())["cells"]


def test_the_notebook_has_no_outputs():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)


@pytest.mark.slow
def test_the_export_holds_the_training_of_each_stage(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for cell in (cell for cell in CELLS if cell["cell_type"] == "code"):
        source = "".join(cell["source"])
        if source.startswith("!grpokit "):
            assert main(source.split()[1:]) == 0
        else:
            exec(source, scope)
        if "parameters" in cell["metadata"].get("tags", ()):
            scope |= {"MODEL": model_folder, "LARGEST": 5, "HELD_OUT": 3, "SFT_STEPS": 150, "GRPO_STEPS": 10}

    def logits(model):
        return model.cpu().float()(torch.arange(3, 20)[None]).logits.detach()

    def adapted(stage):
        options = {"dtype": scope["dtype"], "quantization_config": scope["four_bits"], "device_map": "cpu"}
        base = AutoModelForCausalLM.from_pretrained(model_folder, **options).dequantize()
        return PeftModel.from_pretrained(base, f"grpokit-output/small-card/{stage}")

    sft, grpo, served = logits(adapted("sft")), logits(adapted("grpo")), logits(scope["served"])
    assert (served - grpo).norm() < 0.01 * (grpo - sft).norm()

    rows = [json.dumps({"prompt": f"{a} + 1?", "answer": str(a + 1)}) for a in range(4)]
    for name in ("train.jsonl", "test.jsonl"):
        Path(name).write_text("\n".join(rows))
    Path("sft").symlink_to("grpokit-output/small-card/sft")
    guide = (ROOT / "docs/small-card.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^grpokit (.*)", guide, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["train", "eval", "export"]
    for command in commands:
        assert main(re.sub(r"--max_steps \d+", "--max_steps 2", command).split()) == 0
    assert Path("served/model.safetensors").is_file()
