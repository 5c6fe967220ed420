"""Triton without a GPU, for the tests of every member and for the processes that they start."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import create_function_from_signature


class Compiler:
    """Stands in for a kernel, and compiles it with the arguments that its launcher passes."""

    capability, shared_bytes = 90, 227 * 1024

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
        assert compiled.metadata.shared <= self.shared_bytes, f"{compiled.metadata.shared} bytes of shared memory"
        return compiled


def mend_interpreter(set_attribute=setattr):
    """Triton 3.6 turns a loop bound into an integer in a way that NumPy 2.4 removed."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    set_attribute(interpreter, "_patch_lang_tensor", patch)
