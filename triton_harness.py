"""Triton without a GPU, and a GPU without Triton, for every member's tests and the processes that they start."""

import ast
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

# By compute capability: a card's multiprocessors, and the KiB of shared memory that a kernel may ask for.
CARDS = {75: (40, 64), 80: (108, 163), 86: (82, 99), 89: (128, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100


class Compiler:
    """Stands in for a kernel, and compiles it with the arguments that its launcher passes."""

    capability = 90

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **kwargs):
        target = GPUTarget("cuda", self.capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        options, *source = self.kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        compiled = triton.compile(ASTSource(self.kernel, *source), target=target, options=options.__dict__)
        shared, limit = compiled.metadata.shared, 1024 * CARDS[self.capability][1]
        assert shared <= limit, f"{self.kernel.__name__} takes {shared} bytes of shared memory with {kwargs}"
        assert (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
        return compiled


def mend_interpreter(set_attribute=setattr):
    """Triton 3.6 turns a loop bound into an integer in a way that NumPy 2.4 removed."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    set_attribute(interpreter, "_patch_lang_tensor", patch)


def fp_fusion_settings(package):
    """What each `kernel[grid](...)` in a package's source passes as `enable_fp_fusion`, by file and line."""
    settings = {}
    for file in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            indexed = isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
            if indexed and not ast.unparse(node.func.value).isupper():  # A constant is a table of functions.
                options = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
                settings[f"{file}:{node.lineno}"] = options.get("enable_fp_fusion")
    return settings


# What keeps Triton from running on a GPU, and words that the reason must hold.
OBSTACLES = {
    "t4": "compute capability 8.0",
    "no-compiler": "finds no C compiler",
    "failing-compiler": "cannot build",  # as without Python's headers
    "unwritable-cache": "TRITON_CACHE_DIR",
}


def run_with_obstacle(obstacle, script, tests, tmp_path):
    """Run a script in the folder `tests`, in a process where no kernel may launch. It must print the reason."""
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "TRITON_INTERPRET")}
    env |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    if obstacle == "no-compiler":
        env["PATH"] = str(tmp_path)
    if obstacle == "failing-compiler":
        env["CC"] = shutil.which("false")
    if obstacle == "unwritable-cache":
        (tmp_path / "cache").touch()  # Even root cannot make a folder in a file.
    script = f"import triton_harness; triton_harness.forbid_kernels({obstacle == 't4'})\n{script}"
    result = subprocess.run([sys.executable, "-c", script], cwd=tests, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert OBSTACLES[obstacle] in result.stdout, result.stdout
    assert result.stderr.count("UserWarning: grpokit runs on plain torch") == (obstacle != "t4"), result.stderr


def forbid_kernels(as_t4):
    """For the rest of this process."""
    warnings.filterwarnings("always", ".*runs on plain torch")
    run = JITFunction.run

    def run_only_the_trial(kernel, *args, **options):
        if kernel.fn.__module__.startswith("grpokit") and not kernel.fn.__module__.endswith("triton_trial"):
            sys.exit(f"{kernel.fn.__name__} was launched")  # A probe would swallow an exception.
        return run(kernel, *args, **options)

    JITFunction.run = run_only_the_trial
    if as_t4:
        torch.cuda.init()
        torch.cuda.get_device_capability = lambda device=None: (7, 5)
        torch.mm, torch.addmm = _as_on_a_t4(torch.mm), _as_on_a_t4(torch.addmm)


def _as_on_a_t4(matmul):
    def checked(*operands, **options):
        if "out_dtype" in options and operands[-1].dtype == torch.bfloat16:
            sys.exit("a T4 refuses out_dtype for bfloat16")
        return matmul(*operands, **options)

    return checked
