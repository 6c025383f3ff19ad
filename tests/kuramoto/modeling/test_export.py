"""Coupled models export with a dynamic batch size and length."""

import importlib.util

import pytest
import torch
from onnx.reference import ReferenceEvaluator

from kuramoto_hf.ops.entities import normalize_amplitudes
from tests.kuramoto.modeling.coupled import build_coupled_model, sample_token_ids

DYNAMIC_SHAPES = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 2
COUPLINGS = "attention", "entity", "match"


class TensorInterface(torch.nn.Module):
    def __init__(self, family, coupling):
        super().__init__()
        self.model = build_coupled_model(family, layers=[0], steps=2, coupling=coupling).float()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]


def build_inputs(batch_size, length):
    mask = torch.ones(batch_size, length, dtype=torch.long)
    mask[0, -2:] = 0
    return sample_token_ids(batch_size, length), mask


@pytest.mark.parametrize(
    ("family", "coupling"), [*(("bert", each) for each in COUPLINGS), ("llama", "attention"), ("llama", "entity")]
)
@torch.no_grad()
def test_torch_export_generalizes_to_other_shapes(family, coupling):
    model = TensorInterface(family, coupling).eval()
    exported = torch.export.export(model, build_inputs(2, 8), dynamic_shapes=DYNAMIC_SHAPES).module()
    for inputs in (build_inputs(1, 3), build_inputs(3, 11), build_inputs(1, 520 if family == "llama" else 200)):
        torch.testing.assert_close(exported(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("coupling", COUPLINGS)
@torch.no_grad()
def test_onnx_export_generalizes_to_other_shapes(dynamo, coupling, tmp_path):
    model, path, names = TensorInterface("bert", coupling).eval(), str(tmp_path / "model.onnx"), ["ids", "mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    shapes = {"dynamic_shapes": DYNAMIC_SHAPES} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, build_inputs(2, 8), path, input_names=names, dynamo=dynamo, **shapes)
    # ONNX Runtime is not built for every Python version.
    has_runtime = importlib.util.find_spec("onnxruntime") is not None
    session = importlib.import_module("onnxruntime").InferenceSession(path) if has_runtime else ReferenceEvaluator(path)
    for inputs in (build_inputs(1, 3), build_inputs(3, 11)):
        [actual] = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})
        torch.testing.assert_close(torch.from_numpy(actual), model(*inputs), atol=1e-4, rtol=1e-4)


def test_oscillators_without_amplitude_stay_zero_in_an_optimized_onnx_graph():
    class Readout(torch.nn.Module):
        def forward(self, x):
            return normalize_amplitudes(x)

    x = torch.tensor([[0.0, 3.0, 0.0, 4.0]])
    graph = torch.onnx.export(Readout().eval(), (x,), input_names=["x"]).model_proto
    assert ReferenceEvaluator(graph).run(None, {"x": x.numpy()})[0][0] == pytest.approx([0, 0.6, 0, 0.8])
