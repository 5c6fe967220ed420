import numpy as np
import pytest
import torch


@pytest.fixture
def kernels(monkeypatch):
    """Triton, compiled on a GPU and interpreted elsewhere."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        from triton.runtime import interpreter

        # Triton 3.6 turns a loop bound into an integer in a way that NumPy 2.4 removed.
        patch_tensor = interpreter._patch_lang_tensor

        def patch(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)
    with np.errstate(all="ignore"):
        yield
