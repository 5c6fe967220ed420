"""The monorepo's own rules: who may import whom, and that the bundle matches its members."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(ROOT.glob("packages/*/pyproject.toml"))
MEMBERS = [*PACKAGES, ROOT / "apps/trainer/pyproject.toml"]


def read(path):
    return tomllib.loads(path.read_text())


def imports(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


@pytest.mark.parametrize("project", PACKAGES, ids=lambda path: path.parent.name)
def test_a_package_knows_no_launcher_and_no_sibling_but_the_models(project):
    own = f"grpokit_{project.parent.name}"
    forbidden = re.compile(rf"(?!{own}\b|grpokit_models$)grpokit|accelerate|torch\.distributed|trl")
    assert [name for name in imports(project.parent / "src") if forbidden.match(name)] == []


def test_the_app_uses_only_what_the_packages_export():
    assert [name for name in imports(ROOT / "apps/trainer/src") if re.match(r"grpokit_\w+\.|trl", name)] == []


def test_the_bundle_holds_every_member_and_its_requirements():
    root = read(ROOT / "pyproject.toml")
    sources = {str(typed.parent.relative_to(ROOT)) for path in MEMBERS for typed in path.parent.glob("src/*/py.typed")}
    assert set(root["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]) == sources
    assert len(sources) == len(MEMBERS)

    def name(requirement):
        return re.match(r"[\w-]+", requirement).group()

    version, bundled = root["project"]["version"], {name(item) for item in root["project"]["dependencies"]}
    for project in (read(path)["project"] for path in MEMBERS):
        assert project["version"] == version
        for requirement in project["dependencies"]:
            if requirement.startswith("grpokit-"):
                assert requirement.endswith(f"=={version}")
            else:
                assert name(requirement) in bundled


def test_everything_trains_without_triton_and_liger(tmp_path):
    """As on a Mac."""
    script = """
import sys
sys.modules["triton"] = sys.modules["liger_kernel"] = None
from benchmarks.jobs import Job
from benchmarks.step_run import measure
from benchmarks.workloads import STEPS
logged = measure(Job(library="grpokit", workload=STEPS["cpu-smoke"], steps=1)).timings.logged
print(logged["sampling/sampling_logp_difference/max"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-4
