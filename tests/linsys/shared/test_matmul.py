import pytest
import torch
from torch.nn import functional as F

from linsys_hf._shared import matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_linear_matches_torch_under_autograd_and_function_transforms(monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", True)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 2, 5), (4, 5), (4,))]

    def compute_outputs(linear):
        gradients = torch.autograd.grad(linear(*inputs).square().sum(), inputs)
        return gradients, torch.func.jacrev(linear, (0, 1))(*inputs), torch.vmap(linear, (0, None, None))(*inputs)

    torch.testing.assert_close(compute_outputs(matmul.linear), compute_outputs(F.linear))
