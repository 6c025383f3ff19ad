"""The installed package must keep working on models built by the remote code in repositories published by 0.3.0."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kuramoto_hf import load_kuramoto, settle_steps, trace

SAMPLES = Path(__file__).parents[1] / "storage" / "samples"
INPUTS = {
    "input_ids": torch.tensor([[3, 9, 4, 17, 8, 5], [7, 2, 11, 6, 30, 12]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]]),
}
TRACE_FIELDS = "states", "coupling", "order_parameters", "synchrony", "energy", "movement", "change"


@pytest.mark.parametrize("sample", ["release-0.3.0-default", "release-0.3.0-coupled"])
@torch.no_grad()
def test_settle_steps_and_trace_agree_on_released_remote_code_and_installed_blocks(sample, hub, tmp_path, monkeypatch):
    hub.publish(
        "tester/causal", SAMPLES / "causal", json.loads((SAMPLES / sample / "config.json").read_text())["revision"]
    )
    directory = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    shutil.copy(SAMPLES / "kuramoto_remote_0.3.0.txt", directory / "kuramoto_remote.py")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    remote = get_class_from_dynamic_module("kuramoto_remote.KuramotoLoader", directory).from_pretrained(str(directory))
    installed = load_kuramoto(SAMPLES / sample)
    assert any(type(module).__module__.endswith("kuramoto_remote") for module in remote.modules())
    stored_logits = torch.tensor(json.loads((directory / "logits.json").read_text())["default"])
    torch.testing.assert_close(remote(INPUTS["input_ids"]).logits, stored_logits, atol=2e-5, rtol=0)

    default_logits = remote(**INPUTS).logits
    for options in ({"steps": 1}, {"steps": 5, "tolerance": 0.3, "starts": 3, "seed": 2}):
        with settle_steps(remote, **options), settle_steps(installed, **options):
            logits = remote(**INPUTS).logits
            assert not torch.allclose(logits, default_logits)
            torch.testing.assert_close(logits, installed(**INPUTS).logits, atol=1e-4, rtol=1e-4)
            for actual, expected in zip(trace(remote, INPUTS), trace(installed, INPUTS), strict=True):
                assert actual.layer == expected.layer
                for name in TRACE_FIELDS:
                    torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=1e-4)
    assert torch.equal(remote(**INPUTS).logits, default_logits)
