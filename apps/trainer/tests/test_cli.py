import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import DATA, ROWS, command  # noqa: F401
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file
from tiny import flat, make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from grpokit.cli import main
from grpokit.cli.adapters import lora_config, quantization_config
from grpokit.cli.arithmetic import problems
from grpokit.cli.flags import read_flags
from grpokit.config import GRPOConfig


def first_seen():
    return json.loads(Path("seen.jsonl").read_text().splitlines()[0])


def test_a_file_and_a_reward_file_leave_a_trained_model(grpokit, model_folder):
    status, out, err = grpokit(f"{DATA} --reward_funcs rewards.py:digits answer_reward --learning_rate 1e-2")
    assert status == 0, err
    assert first_seen() == ["1 + 1?", "a b\n#### 2"]
    assert re.search(r"2/2.*reward [\d.]+, [\d,]+ tokens/s", err)
    assert "GRPOTrainer.rollout" in out
    trained, start = (AutoModelForCausalLM.from_pretrained(name) for name in ("grpokit-output/run-1", model_folder))
    assert not torch.equal(flat(trained), flat(start))
    assert json.loads(Path("grpokit-output/run-1/trace.json").read_text())["traceEvents"]


def test_with_no_dataset_it_reports_on_arithmetic_and_keeps_earlier_runs(grpokit):
    Path("grpokit-output/run-1").mkdir(parents=True)
    status, out, err = grpokit("")
    assert status == 0, err
    assert re.search(r"Held-out accuracy: [\d.]+% -> [\d.]+%", out)
    assert out.count("What is ") == 8
    assert Path("grpokit-output/run-2/model.safetensors").exists()


def test_no_held_out_sum_is_trained_on():
    training, held_out = ([sorted(map(int, re.findall(r"\d+", row["prompt"]))) for row in rows] for rows in problems())
    assert len(held_out) == 100
    assert not any(terms in training for terms in held_out)


def test_lora_on_a_saved_dataset_with_evaluation_and_resume(grpokit):
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1])).save_to_disk("saved")
    flags = "--dataset_name saved --prompt_column Question --system_prompt b --reward_funcs rewards.digits --use_peft"
    flags += " --lora_r 2 --lora_target_modules all-linear --eval_strategy epoch --save_steps 1 --learning_rate 1e-2"
    status, out, err = grpokit(f"{flags} --output_dir out")
    assert status == 0, err
    assert re.search(r"eval at step \d: reward [\d.]+", out)
    assert first_seen() == [[{"role": "system", "content": "b"}, {"role": "user", "content": "1 + 1?"}], None]
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    whole = flat(AutoModelForCausalLM.from_pretrained("out"))

    Path("out/adapter_model.safetensors").unlink()
    assert grpokit(f"{flags} --resume_from_checkpoint out/checkpoint-1")[0] == 0
    torch.testing.assert_close(flat(AutoModelForCausalLM.from_pretrained("out")), whole, rtol=0, atol=1e-4)


def test_rewards_get_the_rows_that_data_prints_and_their_own_spelling(grpokit, capsys):
    Path("mixed.jsonl").write_text('{"Question ": "a", "ANSWER": "1"}\n{"question": "b", "groundTruth": "x"}')
    Path("spy.py").write_text(
        "import json\ndef spy(prompts, answer, solution, groundtruth, groundTruth, **_):\n"
        "    json.dump([prompts, answer, solution, groundtruth, groundTruth], open('got.json', 'w'))\n"
        "    return [0] * len(prompts)"
    )
    flags = "--prompt_column QUESTION --system_prompt c"
    assert main(["data", "mixed.jsonl", *flags.split()]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    status, _, err = grpokit(f"--dataset_name mixed.jsonl {flags} --reward_funcs spy.py:spy --num_generations 4")
    assert status == 0, err
    assert "read in lower case: groundTruth" in err
    got = list(zip(*json.loads(Path("got.json").read_text()), strict=True))[::4]
    assert got == [(r["prompt"], r["answer"], r["solution"], r["groundtruth"], r["groundtruth"]) for r in printed]
    assert [row[1:] for row in got] == [("1", "1", None, None), (None, None, "x", "x")]


def first_log():
    return json.loads(Path("grpokit-output/run-1/trainer_state.json").read_text())["log_history"][0]


def save_judge(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    for part in (AutoModelForSequenceClassification.from_config(make_model("llama", num_labels=1).config), tokenizer):
        part.save_pretrained("judge")


def test_the_reward_model_comes_first_and_trls_names_need_no_trl(grpokit, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    save_judge(None)
    names = "trl.rewards.think_format_reward get_soft_overlong_punishment grpokit.rewards.get_repetition_penalty_reward"
    flags = f"--reward_model_name_or_path judge --reward_funcs {names} --reward_weights -2e0 0 0 0 --logging_steps 1"
    status, _, err = grpokit(f"{DATA} {flags}")
    assert status == 0, err
    log = first_log()
    assert log["reward"] == pytest.approx(-2 * log["rewards/judge/mean"])
    assert log["rewards/think_format_reward/mean"] == log["rewards/soft_overlong_punishment_reward/mean"] == 0
    assert -1 < log["rewards/repetition_penalty_reward/mean"] <= 0


def test_a_reward_model_alone_needs_no_answers_but_a_template_for_chat(grpokit):
    save_judge(None)
    flags = "--dataset_name sums.jsonl --prompt_column question --reward_model_name_or_path judge --logging_steps 1"
    status, _, err = grpokit(f"{flags} --as_chat")
    assert (status, "'judge' has no chat template" in err) == (2, True)
    assert grpokit(flags)[0] == 0
    assert [key for key in first_log() if key.startswith("rewards/")] == ["rewards/judge/mean", "rewards/judge/std"]


@pytest.mark.parametrize("source", ["--dataset_name data --dataset_streaming", "--config mixture.yaml"])
def test_a_stream_trains_and_evaluates_with_named_columns(grpokit, source):
    Path("data").mkdir()
    for split in ("train", "test"):
        Path(f"data/{split}.jsonl").write_text(Path("sums.jsonl").read_text())
    Path("mixture.yaml").write_text("datasets: [{path: data}, {path: sums.jsonl}]\nstreaming: true\n")
    flags = "--prompt_column question --answer_column result --as_chat --reward_funcs rewards.py:digits"
    status, out, err = grpokit(f"{source} {flags} --eval_dataset_name data --eval_strategy steps --eval_steps 2")
    assert status == 0, err
    assert "(streamed)" in out
    assert re.search(r"eval at step \d: reward [\d.]+", out)
    assert first_seen() == [[{"role": "user", "content": "1 + 1?"}], "a b\n#### 2"]


def test_lora_on_experts_needs_no_further_flag(grpokit):
    make_model("mixtral").save_pretrained("mixture")
    make_tokenizer().save_pretrained("mixture")
    flags = "--use_peft --lora_target_parameters experts.gate_up_proj experts.down_proj --output_dir run"
    assert grpokit(f"{DATA} --model_name_or_path mixture --reward_funcs rewards.py:digits {flags}")[0] == 0
    assert any("experts" in name for name in load_file("run/adapter_model.safetensors"))


def test_qlora_trains_an_adapter_on_quantized_weights(grpokit, monkeypatch):
    loaded, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1]
    )
    status, _, err = grpokit(f"{DATA} --use_peft --load_in_4bit --reward_funcs rewards.py:digits --learning_rate 1e-2")
    assert status == 0, err
    assert loaded[0].is_loaded_in_4bit
    assert any(weight.any() for name, weight in loaded[0].named_parameters() if "lora_B" in name)


def test_adapter_flags_reach_their_configs(model_folder, tmp_path):
    flags = "--use_peft --lora_target_modules .*q_proj --load_in_4bit --bnb_4bit_quant_type fp4 --use_bnb_nested_quant"
    job, _ = read_flags([*flags.split(), "--dtype", "auto", "--model_name_or_path", model_folder])
    config = quantization_config(job, GRPOConfig(str(tmp_path)))
    assert (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant) == ("fp4", True)
    assert config.bnb_4bit_compute_dtype == torch.float32
    assert lora_config(job).target_modules == ".*q_proj"


def test_settings_without_effect_are_named():
    flags = "--use_peft false --lora_r 4 --lora_alpha 32 --use_bnb_nested_quant --dataset_name a/b --streaming"
    assert list(read_flags([*flags.split(), "--num_processes", "1"])[0].idle_settings()) == [
        "No effect, as use_peft is off: lora_r.",
        "No effect, as load_in_4bit is off: use_bnb_nested_quant.",
        "No effect, as only a `datasets` mixture reads it: streaming.",
    ]


def test_a_setting_may_be_a_number_or_a_word():
    assert [read_flags(["--checkpointed_layers", text])[1]["checkpointed_layers"] for text in ("2", "all")] == [
        2,
        "all",
    ]


def test_a_mapping_that_takes_no_text_is_read(tmp_path):
    (tmp_path / "run.yaml").write_text("liger_kernel_config: {rope: false}\n")
    assert read_flags(["--config", str(tmp_path / "run.yaml")])[1] == {"liger_kernel_config": {"rope": False}}


def test_a_yaml_null_switches_a_default_off(tmp_path):
    (tmp_path / "run.yaml").write_text("vllm_importance_sampling_clip_max: null\n")
    assert read_flags(["--config", str(tmp_path / "run.yaml")])[1] == {"vllm_importance_sampling_clip_max": None}


def test_yaml_values_get_their_types_and_flags_override_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPOKIT_TEST", "")
    (tmp_path / "run.yaml").write_text(
        "env: {GRPOKIT_TEST: 1}\nlearning_rate: 1e-6\nbeta: 0.5\nsave_strategy: no\nbf16: false\nmin_p: null\n"
        "reward_weights: [1, -0.5]\nlr_scheduler_kwargs: {min_lr: 1e-7}\nreport_to: [none]\ndataset_name: a.csv\n"
    )
    job, values = read_flags(["--config", str(tmp_path / "run.yaml"), "--beta", "0.1", "--fp16"])
    assert job.dataset_name == "a.csv"
    assert json.loads(values.pop("lr_scheduler_kwargs")) == {"min_lr": 1e-7}
    assert values == {
        "learning_rate": 1e-6,
        "beta": 0.1,
        "save_strategy": "no",
        "bf16": False,
        "fp16": True,
        "reward_weights": [1.0, -0.5],
        "report_to": "none",
    }
    assert sys.modules["os"].environ["GRPOKIT_TEST"] == "1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lerning_rate 1", "--lerning_rate is not a flag. Did you mean --learning_rate?"),
        ("--bf16 true stray", "'stray' belongs to no flag"),
        ("--learning_rate fast", "--learning_rate.*'fast'"),
        ("--temperature -1", "temperature"),
        ("--loss_type ppo", "ppo.*dapo"),
        ("--generation_kwargs {oops", "generation_kwargs.*not valid JSON"),
        ("--report_to tensorbord", "tensorbord"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--nnodes 4", "nnodes is 4.*torchrun"),
        ("--num_processes 0", "--num_processes must be 1 or more"),
        ("--fsdp", "fsdp shards over the processes of a launcher, and there is none"),
        ("--accelerate_config zero2", "--accelerate_config is not a flag. Give it to a launcher"),
        ("--mixed_precision bf16", "Use bf16 or fp16"),
        ("--config null.yaml", "null.yaml: beta cannot be null"),
        ("--load_in_4bit --dataset_name absent.jsonl", "Add --use_peft"),
        ("--load_in_4bit --load_in_8bit --use_peft", "Keep one"),
        ("--reward_model_name_or_path nobody/nothing", "Cannot load the reward model 'nobody/nothing'"),
        ("--reward_funcs trl.rewards.nothing", "not a built-in reward. They are: accuracy_reward"),
        ("--dataset_name sums.jsonl --prompt_column question --reward_funcs accuracy_reward", "--answer_column"),
        ("--eval_strategy steps --metric_for_best_model accuracy", "accuracy is not a metric"),
        ("--lora_r 4", "without --use_peft"),
        ("--use_peft --lora_target_modules nothing --dataset_name absent.jsonl", "layers are.*q_proj.*nothing"),
        ("--config absent.yaml", "Cannot read --config absent.yaml"),
        ("--config typo.yaml", "typo.yaml, line 1: 'betta' is not a setting. Did you mean beta?"),
        ("--config value.yaml", "value.yaml: .*num_generations.*'many'"),
        ("--config broken.yaml", "broken.yaml is not valid YAML.*line 1"),
        ("--model_name_or_path nobody/nothing", "Cannot load the model 'nobody/nothing'"),
        ("--model_name_or_path ./no/such/folder", "Cannot load the model './no/such/folder'"),
        ("--dataset_name absent.jsonl", "'absent.jsonl' does not exist"),
        ("--dataset_name nobody/nothing", "Cannot load the dataset 'nobody/nothing'"),
        ("--dataset_name sums.jsonl", "no column 'prompt'. Set --prompt_column to one of: question, result"),
        ("--dataset_name sums.jsonl --prompt_column question", "--answer_column"),
        (f"{DATA} --answer_column answr", "no column 'answr'"),
        (f"{DATA} --eval_strategy epoch", "--eval_dataset_name"),
        ("--reward_funcs answer_rewad", "Did you mean answer_reward?"),
        ("--reward_funcs rewards.py", "file.py:function"),
        ("--reward_funcs absent.py:f", "'absent.py' does not exist"),
        ("--reward_funcs rewards.py:digit", "no function 'digit'. It defines: digits"),
        ("--reward_funcs crash.py:f", "crash.py fails at line 2 with ZeroDivisionError"),
        ("--resume_from_checkpoint true", "needs --output_dir"),
        ("--resume_from_checkpoint auto", "needs --output_dir"),
        ("--resume_from_checkpoint nowhere", "not a whole checkpoint"),
        ("--output_dir rewards.py", "is a file"),
    ],
)
def test_a_mistake_gets_one_message(grpokit, flags, message):
    files = {"typo.yaml": "betta: 1", "value.yaml": "num_generations: many", "broken.yaml": "a: [", "crash.py": "\n1/0"}
    for name, text in {**files, "null.yaml": "beta:"}.items():
        Path(name).write_text(text)
    status, _, err = grpokit(flags)
    assert status == 2
    assert re.search(f"^grpokit train: error: .*{message}", err.splitlines()[-1]), err
    assert not Path("grpokit-output").exists()


@pytest.mark.slow
def test_the_installed_command_exits_with_one_line(tmp_path):
    result = subprocess.run([sys.executable, "-m", "grpokit", "train", "--nope"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == ["grpokit train: error: --nope is not a flag. --help lists them all."]


def test_help_lists_the_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    assert {"--config", "--prompt_column", "--num_generations", "--learning_rate"} <= set(
        capsys.readouterr().out.split()
    )


def test_help_gives_defaults_and_says_what_has_no_effect(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "sapo's gate for the others. Default: 1.05." in text
    assert "No effect: dropout is always off." in text
    assert "Not supported. It would break up groups." in text
