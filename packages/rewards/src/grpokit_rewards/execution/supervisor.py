"""The program that `sandbox` starts: a JSON job on each line in, the job's output or null on each line out.

It keeps the limits from inside the sandbox, where the trainer's signals may not reach, and it outlives a killed trainer
long enough to clean up. It is sent as text, so it may use only the standard library of Python 3.10.
"""

import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.002  # seconds
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # numpy would reserve memory for a thread on each core.
    "PYTHONHASHSEED": "0",  # The order of a set must not decide a score.
    "PYTHONUTF8": "1",
}


def main() -> None:
    if sys.platform == "linux":  # Orphans become this process's children, even those that left its group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            reply = {"output": _run(**json.loads(line))}
        except (OSError, subprocess.SubprocessError) as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), flush=True)


def _run(code: str, arguments: list[str], stdin: str, seconds: float, memory: int, output: int) -> str | None:
    """What the program printed, or None unless it ended well and within its limits."""
    # Files, not pipes: the system bounds their size, and neither side can block the other.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, TemporaryFile() as given, TemporaryFile() as printed:
        Path(folder, "solution.py").write_bytes(code.encode(errors="replace"))
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-B", "-s", *arguments],
            stdin=given,
            stdout=printed,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={**os.environ, **_ENVIRONMENT, "HOME": folder, "TMPDIR": folder},
            preexec_fn=lambda: _limit(memory, output),
        )
        try:
            _wait(process, seconds)
        finally:
            process.kill()
            process.wait()
            _kill_orphans()
        printed.seek(0)
        text = printed.read(output + 1)
    return text.decode(errors="replace") if process.returncode == 0 and len(text) <= output else None


def _limit(memory: int, output: int) -> None:
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: output + 1, resource.RLIMIT_CORE: 0}
    for kind, size in limits.items():
        with suppress(ValueError):  # A lower limit holds already, or this is memory on macOS.
            resource.setrlimit(kind, (size, size))


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        if select.select([sys.stdin], [], [], _POLL)[0]:  # The pipe has closed: the trainer gave up, or died.
            sys.exit()


def _kill_orphans() -> None:
    with suppress(ChildProcessError):  # None is left.
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for entry in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, IndexError):  # It has just ended.
                    parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
                    if int(parent) == os.getpid():
                        os.kill(int(entry.name), signal.SIGKILL)
            time.sleep(_POLL)


if __name__ == "__main__":
    main()
