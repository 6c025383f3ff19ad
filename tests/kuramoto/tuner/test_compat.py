"""The assumptions of compat.py about PEFT and transformers. After an upgrade, a failure names the broken one."""

import inspect

import pytest
import torch
from peft import (
    PeftConfig,
    PeftType,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import fsdp_auto_wrap_policy
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import AutoModelForSequenceClassification

from kuramoto_hf import KuramotoConfig, inject_kuramoto, load_kuramoto
from kuramoto_hf.tuner.compat import LayerBase, TunerBase, get_declared_layer_classes, list_auto_classes, was_loaded
from tests.kuramoto.models import IDS, SMALL, build_model, build_trained_model, compute_logits


def test_added_peft_type_behaves_like_builtin_members():
    assert PeftType("KURAMOTO") is PeftType.KURAMOTO is PeftType["KURAMOTO"]
    assert PeftType.KURAMOTO in list(PeftType)


@pytest.mark.parametrize(
    ("actual", "expected", "name"),
    [
        (TunerBase, BaseTuner, "_remove_adapter_name_from_key"),
        (TunerBase, BaseTuner, "_remap_adapter_state_dict_for_load"),
        (LayerBase, BaseTunerLayer, "_move_adapter_to_device_of_base_layer"),
    ],
)
def test_private_overrides_match_peft_signatures(actual, expected, name):
    assert list(inspect.signature(vars(actual)[name].__get__(None, actual)).parameters) == list(
        inspect.signature(getattr(expected, name)).parameters
    )


@pytest.mark.parametrize("low_memory", [False, True])
def test_peft_state_dict_functions_use_the_saved_keys(tmp_path, low_memory):
    model = build_trained_model(modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path)
    state = get_peft_model_state_dict(model)
    assert state.keys() == load_file(tmp_path / "adapter_model.safetensors").keys()
    config = PeftConfig.from_pretrained(str(tmp_path))
    assert isinstance(config, KuramotoConfig)
    fresh = get_peft_model(build_model(), config, low_cpu_mem_usage=low_memory)
    set_peft_model_state_dict(fresh, state, low_cpu_mem_usage=low_memory)
    assert torch.equal(compute_logits(fresh), compute_logits(model))


def test_set_peft_model_state_dict_rejects_mismatched_blocks():
    with pytest.raises(ValueError, match="is missing"):
        set_peft_model_state_dict(
            inject_kuramoto(build_model(), [0, 1], **SMALL), get_peft_model_state_dict(build_trained_model())
        )


def test_peft_reports_model_status():
    status = build_trained_model().get_model_status()
    assert (status.num_adapter_layers, status.enabled, status.active_adapters) == (2, True, ["default"])


def test_transformers_still_flags_loaded_weights_and_declares_its_layers(base_directory):
    model = AutoModelForSequenceClassification.from_pretrained(base_directory)
    assert [key for key, weight in model.named_parameters() if not was_loaded(weight)] == ["score.weight"]
    assert "LlamaDecoderLayer" in get_declared_layer_classes(model)
    assert list_auto_classes(model) == ["AutoModelForSequenceClassification"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fsdp_1_calls_every_unit_of_the_peft_wrap_policy(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = build_trained_model(build_model().to(dtype)).train()
        model.get_base_model().model.norm.weight.data += 1
        expected = compute_logits(model)
        sharded = FSDP(model, auto_wrap_policy=fsdp_auto_wrap_policy(model), device_id=IDS.device)
        unused_units = set(FSDP.fsdp_modules(sharded))
        for unit in unused_units:
            unit.register_forward_pre_hook(lambda unit, _: unused_units.discard(unit))
        output = sharded(input_ids=IDS, labels=IDS)
        output.loss.backward()
        assert not unused_units
        torch.testing.assert_close(output.logits, expected)
        model.save_pretrained(tmp_path / "blocks", state_dict=sharded.state_dict())
    finally:
        torch.distributed.destroy_process_group()
    stored = load_file(tmp_path / "blocks/adapter_model.safetensors")
    assert [key for key in stored if "kuramoto" not in key] == ["base_model.model.model.norm.weight"]
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "blocks", build_model().to(dtype))), expected)
