"""The contract of the Transformers backends of vLLM 0.36 and SGLang 1.0, reproduced without those servers."""

import json

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kuramoto_hf.tuner.export import export_model
from tests.kuramoto.models import IDS, build_trained_model

pytestmark = pytest.mark.usefixtures("private_modules_cache")
SEQUENCES = [IDS[0], IDS[1, :4], IDS[1, 3:4]]


class ServerLinear(nn.Module):
    """Like the servers' parallel linear layers, this is not an `nn.Linear`."""

    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight

    def forward(self, x):
        return x @ self.weight.T


def attend_within_sequences(module, query, key, value, attention_mask, *, sequence_mask, **kwargs):
    assert attention_mask is None
    return nn.functional.scaled_dot_product_attention(query, key, value, sequence_mask).transpose(1, 2), None


@pytest.fixture(params=["vllm", "sglang"])
def backend(request, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, request.param, attend_within_sequences)
    return request.param


def load_server_config(directory, backend, **overrides):
    config = AutoConfig.from_pretrained(directory, trust_remote_code=True)
    config.update(overrides)
    config._attn_implementation = backend
    return config


def load_as_server(directory, backend, **overrides):
    with init_empty_weights(include_buffers=False):
        model = AutoModel.from_config(load_server_config(directory, backend, **overrides), trust_remote_code=True)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            assert "kuramoto" not in path  # A server would quantize or shard it.
            model.set_submodule(path, ServerLinear(module))
    tensors = load_file(directory / "model.safetensors")
    tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items() if key != "lm_head.weight"}
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def run_flat_batch(forward, sequences):
    sequence_indices = torch.cat([torch.full_like(ids, index) for index, ids in enumerate(sequences)])
    return forward(
        input_ids=torch.cat(sequences)[None],
        position_ids=torch.cat([torch.arange(len(ids)) for ids in sequences])[None],
        use_cache=False,
        return_dict=False,
        sequence_mask=(sequence_indices[:, None] == sequence_indices).tril(),
    )[0][0]


def get_auto_model_class(directory):
    reference = json.loads((directory / "config.json").read_text())["auto_map"]["AutoModel"]
    return get_class_from_dynamic_module(reference, directory)


@torch.no_grad()
@pytest.mark.parametrize("steps", [None, 5])
def test_flat_batch_with_replaced_linear_layers_matches_separate_sequences(backend, steps, tmp_path):
    model = build_trained_model()
    export_model(model, tmp_path)
    [architecture] = json.loads((tmp_path / "config.json").read_text())["architectures"]
    assert architecture == "KuramotoLlamaForCausalLM"  # A server would use its own Llama, which has no blocks.
    assert get_auto_model_class(tmp_path).is_backend_compatible()
    outputs = [model(ids[None], output_hidden_states=True, settle_steps=steps) for ids in SEQUENCES]
    expected = torch.cat([output.hidden_states[-1][0] for output in outputs])
    torch.testing.assert_close(
        run_flat_batch(load_as_server(tmp_path, backend, settle_steps=steps), SEQUENCES), expected
    )


@torch.no_grad()
@pytest.mark.parametrize("backend", ["vllm"], indirect=True)
def test_forward_compiles_as_one_graph_for_any_token_count(backend, tmp_path):
    export_model(build_trained_model(layers=[1]), tmp_path)
    model = load_as_server(tmp_path, backend)
    compiled = torch.compile(model.forward, backend="eager", fullgraph=True, dynamic=True)
    run_flat_batch(compiled, SEQUENCES)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run_flat_batch(compiled, SEQUENCES * 9)
    torch.testing.assert_close(actual, run_flat_batch(model, SEQUENCES * 9))


def test_head_class_builds_its_backbone_from_the_auto_model_class(backend, tmp_path):
    export_model(build_trained_model(), tmp_path)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(load_server_config(tmp_path, backend), trust_remote_code=True)
    assert type(model.model) is get_auto_model_class(tmp_path)
    assert model.state_dict().keys() == load_file(tmp_path / "model.safetensors").keys()


def test_coupled_export_is_rejected(backend, tmp_path):
    export_model(build_trained_model(couple_tokens=True), tmp_path)
    assert not get_auto_model_class(tmp_path).is_backend_compatible()
    with pytest.raises(ValueError, match=r"couple_tokens=True.*vLLM"):
        load_as_server(tmp_path, backend)
