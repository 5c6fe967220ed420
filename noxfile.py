"""Test sessions. Each member runs in a venv that holds only what it declares, so a missing dependency shows."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.sessions = ["tests", "lint"]

MEMBERS = {
    "profiling": "packages/profiling",
    "models": "packages/models",
    "checkpointing": "packages/checkpointing",
    "loss": "packages/loss",
    "packing": "packages/packing",
    "generation": "packages/generation",
    "rewards": "packages/rewards",
    "trainer": "apps/trainer",
}
SLOW_PACKAGES = ["checkpointing", "loss", "packing", "generation"]


def sync(session: nox.Session, *selection: str) -> None:
    """Install from the lock. Members are rebuilt each time, as uv would reuse a wheel after its source has changed."""
    rebuild = [f"--reinstall-package=grpokit-{member}" for member in MEMBERS]
    command = ["uv", "sync", "--quiet", "--locked", "--no-editable", "--no-default-groups", *rebuild, *selection]
    environment = {"UV_PROJECT_ENVIRONMENT": session.virtualenv.location, "VIRTUAL_ENV": session.virtualenv.location}
    session.run_install(*command, env=environment, external=True)
    # CI machines often switch bytecode off, and then every subprocess of a test compiles torch anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None


def run_tests(session: nox.Session, folder: str, marker: str = "not slow") -> None:
    """The models are tiny, so two processes of one thread are faster than one of two."""
    options = ["-q", "-m", marker, "--numprocesses=2", "--dist=worksteal"]
    session.run("pytest", *options, str(Path(folder) / "tests"), *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("member", [*MEMBERS, "workspace"], ids=[*MEMBERS, "workspace"])
def tests(session: nox.Session, member: str) -> None:
    """Each member's tests in its own venv, then `tests/`."""
    package = [] if member == "workspace" else [f"--package=grpokit-{member}"]
    sync(session, *package, "--group=test")
    run_tests(session, MEMBERS.get(member, "."))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, and the layers of imports and mypy on the source."""
    sync(session, "--group=dev", "--group=lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.run("mypy")


@nox.session(python="3.11")
def old_torch(session: nox.Session) -> None:
    """grpokit-checkpointing on a torch whose autocast loses gradients: they must be lost without the helper."""
    session.install("torch==2.1.2", "pytest", "--editable", MEMBERS["models"], "--editable", MEMBERS["checkpointing"])
    files = [f"{MEMBERS['checkpointing']}/tests/test_{name}.py" for name in ("autocast", "stacks", "readme")]
    session.run("pytest", "-q", *files, *session.posargs, env={"GRPOKIT_REQUIRE_AUTOCAST_FAULT": "1"})


@nox.session
def slow(session: nox.Session) -> None:
    """Installs from wheels and from git, the README's first command on the real model, and the report in Chromium."""
    sync(session, "--group=test")
    session.run("pytest", "-m", "slow", "--durations=0", "tests", *session.posargs)


@nox.session
@nox.parametrize("member", SLOW_PACKAGES, ids=SLOW_PACKAGES)
def slow_packages(session: nox.Session, member: str) -> None:
    """A package's long tests: compiling kernels for each GPU, most runs in Triton's interpreter, and subprocesses."""
    sync(session, f"--package=grpokit-{member}", "--group=test")
    run_tests(session, MEMBERS[member], "slow")


@nox.session
def distributed(session: nox.Session) -> None:
    """Four ranks on two nodes, killed and stuck ranks, and each launcher."""
    sync(session, "--package=grpokit-trainer", "--group=test")
    session.run(
        "pytest", "-m", "slow", "--durations=0", f"{MEMBERS['trainer']}/tests/test_launches.py", *session.posargs
    )


@nox.session
def lowest(session: nox.Session) -> None:
    """All tests on the oldest supported torch, transformers, triton and accelerate, outside the lock."""
    floors = ["torch==2.11.*", "transformers==5.17.*", "triton==3.6.*", "accelerate==1.15.*", "datasets==4.8.*"]
    floors += ["peft==0.22.0", "math-verify==0.9.0"]
    groups = [f"--group={folder}/pyproject.toml:test" for folder in MEMBERS.values()]
    session.install(*floors, *groups, "trl==1.20.0", *MEMBERS.values())
    for folder in [*MEMBERS.values(), "."]:
        run_tests(session, folder)
