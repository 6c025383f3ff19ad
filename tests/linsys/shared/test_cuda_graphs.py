"""The parts of CUDA graph capture that run without a GPU. `tests/linsys/test_cuda.py` has the rest."""

import math

import pytest
import torch
from torch import nn

from linsys_hf._shared.cuda_graphs import do_outputs_match, has_hooks


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_of_submodules_and_global_hooks_are_detected(kind):
    model = nn.Sequential(nn.Linear(1, 1))
    model.register_state_dict_post_hook(lambda *args: None)
    registrations = getattr(model[0], f"register_{kind}_hook"), nn.modules.module.register_module_forward_hook
    for register in registrations:
        assert not has_hooks(model)
        with register(lambda *args: None):
            assert has_hooks(model)


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        ([1.0, 2.00001], [1.0, 2.0], True),
        ([1.0, 2.01], [1.0, 2.0], False),
        ([1.0, math.nan], [1.0, 2.0], False),
        ([1.0, math.nan], [1.0, math.inf], True),
        ([2.0, math.inf], [1.0, math.inf], False),
        ([1j], [-1j], False),
        ([1, 2], [1, 3], False),
        ([1, 2], [1.0, 2.0], False),
    ],
)
def test_output_comparison(actual, expected, matches):
    assert do_outputs_match([torch.tensor(actual)], [torch.tensor(expected)], 1e-4) == matches
