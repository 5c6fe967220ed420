"""What the tests of every member share. It imports no member, so each still runs in a venv of its own."""

import copy
import gc
import io
import os
import re
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

import pytest
import torch

NEWEST_FAMILIES = {"lfm3"}  # which the oldest supported transformers lacks

# hypothesis keeps a cache even with no database.
os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.path.abspath(".pytest_cache/hypothesis"))
# A shell's background job inherits an ignored SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any test module is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # transformers 5.17 would call fla on a CPU, in the stock models that tests compare with.
    sys.modules.setdefault("fla", None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Hide what lives between tests from the collector, or the `gc.collect()` of each `Trainer.train` takes 0.5 s."""
    gc.collect()
    gc.freeze()
    return (yield)


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    for name in parameters:
        if isinstance(name, str) and name in NEWEST_FAMILIES and not find_spec(f"transformers.models.{name}"):
            pytest.skip(f"this release of transformers has no {name}")


def _examples(readme):
    blocks = re.findall(r"^```python\n(.*?)^```", readme.read_text(), flags=re.DOTALL | re.MULTILINE)
    assert blocks, f"{readme} has no Python example"
    return "\n".join(blocks)


@pytest.fixture
def exec_readme():
    """Like `run_readme`, but in this process, which saves importing torch again."""

    def run(readme):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(_examples(readme), readme, "exec"), {"__name__": "__main__"})
        return printed.getvalue()

    return run


@pytest.fixture
def run_readme(tmp_path):
    """Run the Python blocks of a Markdown file as one script, as a user would, and return what it prints."""

    def run(readme):
        script = tmp_path / "example.py"
        script.write_text(_examples(readme))
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        result = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def in_four_bits():
    """Quantise a model's linear layers but its head, and return it with a twin that holds the same weights densely."""
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def quantise(dense, **options):
        model, options = copy.deepcopy(dense), {"quant_type": "nf4", "compute_dtype": dense.dtype} | options
        for name, layer in dense.named_modules():
            if type(layer) is torch.nn.Linear and name != "lm_head":
                packed = bitsandbytes.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, **options)
                packed.support_avx512bf16_for_cpu = False  # That form has no backward pass.
                packed.weight.data, packed.bias = layer.weight.data.cpu(), copy.deepcopy(layer.bias)
                model.set_submodule(name, packed.to(dense.device))
                layer.weight.data = bitsandbytes.functional.dequantize_4bit(packed.weight, packed.weight.quant_state)
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this.
        return model, dense

    return quantise


@pytest.fixture(params=["80", "86", "89", "90", "100", "120"])
def capability(request):
    """Of each kind of card that all kernels run on. Before these, only decoding has any."""
    return request.param


@pytest.fixture
def run_compiler():
    """Run a script that compiles kernels, which the interpreter would prevent here, and return what it prints."""
    pytest.importorskip("triton")

    def run(script, *arguments):
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `triton_harness`
        result = subprocess.run([sys.executable, script, *arguments], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def kernels(monkeypatch):
    """Triton, compiled on a GPU and interpreted elsewhere."""
    pytest.importorskip("triton")
    np = pytest.importorskip("numpy")
    if not torch.cuda.is_available():
        from triton_harness import mend_interpreter

        mend_interpreter(monkeypatch.setattr)
    with np.errstate(all="ignore"):
        yield
