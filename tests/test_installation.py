"""Install as a user would, outside the checkout, and run the main job. `nox -s slow` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
MEMBERS = {f"grpokit-{path.name}": path for path in [*sorted(ROOT.glob("packages/*")), ROOT / "apps/trainer"]}
SHORT_JOB = ["train", "--max_steps", "1", "--max_completion_length", "4", "--dataset_name", "sums.csv", "--as_chat"]


def run(*command, cwd):
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "TRITON_INTERPRET", "UV_PROJECT_ENVIRONMENT")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, *requirements):
    run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
    run("uv", "pip", "install", "--python", "venv", *requirements, cwd=folder)
    return folder / "venv" / "bin"


def check_main_job(tools, folder):
    (folder / "sums.csv").write_text("prompt,answer\nWhat is 1 + 1?,2\n")
    run(tools / "grpokit", *SHORT_JOB, "--output_dir", "out", cwd=folder)
    load = "import transformers; print(transformers.AutoModelForCausalLM.from_pretrained('out').num_parameters())"
    assert int(run(tools / "python", "-c", load, cwd=folder)) == 134_515_008


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for name in MEMBERS:
        run("uv", "build", "--package", name, "--out-dir", folder, cwd=ROOT)
    return {name: next(folder.glob(f"{name.replace('-', '_')}-*.whl")) for name in MEMBERS}


@pytest.mark.parametrize("name", [name for name in MEMBERS if name != "grpokit-trainer"])
def test_a_package_runs_its_example_alone(wheels, tmp_path, name):
    if name == "grpokit-models":
        requirements = [f"{wheels[name]}[transformers]"]
    elif "grpokit-models" in (MEMBERS[name] / "pyproject.toml").read_text():
        requirements = [wheels[name], wheels["grpokit-models"]]
    else:
        requirements = [wheels[name]]
    tools = install(tmp_path, *requirements)
    blocks = re.findall(r"^```python\n(.*?)^```", (MEMBERS[name] / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert run(tools / "python", "-c", "\n".join(blocks), cwd=tmp_path).strip()
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/grpokit*/py.typed"))) == len(requirements)


def test_the_main_job_runs_from_the_wheels(wheels, tmp_path):
    check_main_job(install(tmp_path, *wheels.values()), tmp_path)


def test_uv_installs_the_last_commit_from_git(tmp_path):
    check_main_job(install(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path)


def test_pip_installs_the_last_commit_from_git(tmp_path):
    tools = install(tmp_path, "pip")
    run(tools / "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    check_main_job(tools, tmp_path)
