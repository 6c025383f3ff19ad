"""On a GPU each operator costs a launch, so a block may add only a few to a layer of SmolLM2-135M's shape.

The count includes allocations and Triton launches, and excludes views.
"""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaModel

from kuramoto_hf import inject_kuramoto
from kuramoto_hf.ops import cuda
from kuramoto_hf.ops.dispatch import Backends

triton = pytest.importorskip("triton")
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})

    def record_launch(self, *args, **kwargs):
        self.count += 1


def count_operators(model, is_training, monkeypatch):
    """The Triton launches are counted and not run, so the outputs are uninitialized."""
    counter = OperatorCounter()
    monkeypatch.setattr(triton.JITFunction, "run", counter.record_launch)
    inputs = torch.randn(1, 8 if is_training else 1, 576, requires_grad=True)
    with counter, torch.set_grad_enabled(is_training):
        output = model.train(is_training)(inputs_embeds=inputs).last_hidden_state
        if is_training:
            output.sum().backward()
    return counter.count


@pytest.mark.parametrize(
    ("is_training", "expected_count", "limit"), [(False, 2, 4), (True, 13, 20)], ids=["decoding", "training"]
)
def test_block_adds_few_operators_to_its_layer(is_training, expected_count, limit, monkeypatch):
    monkeypatch.setitem(Backends.kernels, "cpu", cuda.run_cuda_kernel)
    monkeypatch.setattr(cuda, "_is_verified", lambda *variant: True)

    def count_with(add_adapter):
        base = LlamaModel(LlamaConfig(**SHAPE, num_hidden_layers=1, vocab_size=8)).requires_grad_(False)
        return count_operators(add_adapter(base), is_training, monkeypatch)

    base_count = count_with(lambda base: base)
    lora_count = count_with(lambda base: get_peft_model(base, LoraConfig(target_modules="all-linear"))) - base_count
    block_count = count_with(inject_kuramoto) - base_count
    assert block_count == expected_count <= limit < lora_count
