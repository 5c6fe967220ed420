"""Test sessions. Each member runs in a venv that holds only what it declares, so a missing dependency shows."""

from pathlib import Path

import nox

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "uv"
nox.options.sessions = ["tests", "lint"]
nox.options.parallel = 2

MEMBERS = {
    project.parent.name: project.parent.as_posix()
    for group in ("apps", "packages")
    for project in sorted(Path(group).glob("*/pyproject.toml"))
}
# The two longest come first, so that the cores finish together.
SUITES = {"trainer": MEMBERS["trainer"], "workspace": "."} | MEMBERS
each_suite = nox.parametrize("suite", list(SUITES), ids=list(SUITES))

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # The models are tiny, so a second process gains more than a second thread.
TWO_WORKERS = ["--numprocesses=2", "--dist=worksteal"]
NO_TESTS_SELECTED = 5


def sync(session: nox.Session, *selection: str) -> None:
    """Install from the lock. Members are rebuilt each time, as uv would reuse a wheel after its source has changed."""
    rebuild = [f"--reinstall-package=grpokit-{member}" for member in MEMBERS]
    command = ["uv", "sync", "--quiet", "--locked", "--no-editable", "--no-default-groups", *rebuild, *selection]
    environment = {"UV_PROJECT_ENVIRONMENT": session.virtualenv.location, "VIRTUAL_ENV": session.virtualenv.location}
    session.run_install(*command, env=environment, external=True)
    share_bytecode(session)


def share_bytecode(session: nox.Session) -> None:
    """Compile torch and transformers once for all venvs, even where bytecode is switched off.

    Python's cache is keyed by path, so each venv's place in it links to one folder. An entry is checked against its
    source's size and time, and these agree because uv links the same files into each venv.
    """
    cache, venv = session.cache_dir.resolve() / "bytecode", Path(session.virtualenv.location)
    shared, own = cache / "venv", cache / venv.relative_to(venv.anchor)
    shared.mkdir(parents=True, exist_ok=True)
    own.parent.mkdir(parents=True, exist_ok=True)
    if not own.exists():
        own.symlink_to(shared)
    session.env.update(PYTHONPYCACHEPREFIX=str(cache), PYTHONDONTWRITEBYTECODE=None)


def sync_suite(session: nox.Session, suite: str) -> None:
    package = [f"--package=grpokit-{suite}"] if suite in MEMBERS else []
    sync(session, *package, "--group=test")


def run_fast_tests(session: nox.Session, suite: str) -> None:
    """Each worker imports torch and transformers again, which only the trainer's tests repay."""
    workers = TWO_WORKERS if suite == "trainer" else []
    session.run("pytest", "-q", "-m", "not slow", *workers, f"{SUITES[suite]}/tests", *session.posargs, env=ONE_THREAD)


@nox.session(allow_parallel=True)
@each_suite
def tests(session: nox.Session, suite: str) -> None:
    """Each member's tests in its own venv, and `tests/` in the whole workspace's."""
    sync_suite(session, suite)
    run_fast_tests(session, suite)


@nox.session(allow_parallel=True)
def lint(session: nox.Session) -> None:
    """ruff on everything, and the layers of imports and mypy on the source."""
    sync(session, "--group=dev", "--group=lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.run("mypy")


@nox.session
@each_suite
def slow(session: nox.Session, suite: str) -> None:
    """The tests marked slow, in the same venvs as `tests`. Those in `tests/` run a real model, on all cores."""
    sync_suite(session, suite)
    workers, threads = (TWO_WORKERS, ONE_THREAD) if suite in MEMBERS else ([], {})
    options = ["-q", "-m", "slow", "--durations=10", *workers, f"{SUITES[suite]}/tests", *session.posargs]
    session.run("pytest", *options, env=threads, success_codes=[0, NO_TESTS_SELECTED])


@nox.session
def distributed(session: nox.Session) -> None:
    """Every test of several ranks, slow or not: two and four ranks, killed and stuck ones, and each launcher."""
    sync_suite(session, "trainer")
    files = [f"{MEMBERS['trainer']}/tests/test_{name}.py" for name in ("ranks", "launches")]
    session.run("pytest", "-q", "--durations=10", *files, *session.posargs, env=ONE_THREAD)


@nox.session
def openenv(session: nox.Session) -> None:
    """The OpenEnv example. OpenEnv stays out of the lock, as it brings gradio and holds other packages back."""
    sync_suite(session, "workspace")
    session.install("openenv>=0.10")
    session.run("pytest", "-q", "tests/test_openenv_example.py", *session.posargs, env=ONE_THREAD)


@nox.session(python="3.11")
def old_torch(session: nox.Session) -> None:
    """grpokit-checkpointing on a torch whose autocast loses gradients: they must be lost without the helper."""
    members = [f"--editable={MEMBERS[name]}" for name in ("models", "checkpointing")]
    session.install("torch==2.1.2", "pytest", *members)
    files = [f"{MEMBERS['checkpointing']}/tests/test_{name}.py" for name in ("autocast", "stacks", "readme")]
    session.run("pytest", "-q", *files, *session.posargs, env={"GRPOKIT_REQUIRE_AUTOCAST_FAULT": "1"})


@nox.session
def lowest(session: nox.Session) -> None:
    """What `tests` runs, on the oldest supported torch, transformers, triton and accelerate, outside the lock."""
    floors = ["torch==2.11.*", "transformers==5.17.*", "triton==3.6.*", "accelerate==1.15.*", "datasets==4.8.*"]
    floors += ["peft==0.22.0", "math-verify==0.9.0"]
    groups = [f"--group={folder}/pyproject.toml:test" for folder in MEMBERS.values()]
    session.install(*floors, *groups, "trl==1.20.0", *MEMBERS.values())
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    for suite in SUITES:
        run_fast_tests(session, suite)
