"""No test runs on an Apple GPU, so torch's own table of kernels says whether the calls would work there."""

from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from kuramoto_hf import load_kuramoto
from tests.kuramoto.models import IDS, build_trained_model


def list_operators_missing_on_mps():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}
    backends = {name: " ".join(entry.get("dispatch", ())) for name, entry in entries.items()}
    for name, entry in entries.items():
        listed = f"{backends[name]} {backends.get(entry.get('structured_delegate'), '')}"
        if "CPU" in listed and "MPS" not in listed and "Composite" not in listed:
            yield name


class OperatorRecorder(TorchDispatchMode, set):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.add(str(operator).removeprefix("aten.").removesuffix(".default"))
        return operator(*args, **(kwargs or {}))


def test_injection_training_saving_and_loading_use_only_mps_operators(base_directory, tmp_path):
    missing = set(list_operators_missing_on_mps())
    assert "mkldnn_linear" in missing
    with OperatorRecorder() as used:
        for dtype in (torch.float32, torch.bfloat16):
            model = build_trained_model(
                AutoModelForCausalLM.from_pretrained(base_directory, dtype=dtype, attn_implementation="eager")
            )
            model(input_ids=IDS, labels=IDS).loss.backward()
            model.save_pretrained(tmp_path / "blocks")
            load_kuramoto(tmp_path / "blocks", dtype=torch.float16)
    assert "mm" in used
    assert used & missing == set()
