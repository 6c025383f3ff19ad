"""Detection of compiler and bfloat16 support."""

import importlib.util
import os
import shutil

import torch


def has_compiler(device: torch.device) -> bool:
    """Return whether `torch.compile` can build code for `device`."""
    if device.type == "cuda":
        # Triton builds its launchers with a C compiler, and requires compute capability 7.0.
        has_tools = importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc"))
        return bool(has_tools) and torch.cuda.get_device_capability(device)[0] >= 7
    return device.type == "cpu" and shutil.which(os.environ.get("CXX", "g++")) is not None


def has_fast_bfloat16(use_cpu: bool) -> bool:
    """Return whether the device has bfloat16 instructions. Emulation is several times slower than float32."""
    if use_cpu:
        cpu = torch.cpu.get_capabilities()
        # On ARM, torch uses the instructions only through the Arm Compute Library.
        has_arm_bfloat16 = cpu.get("bf16") and torch.backends.mkldnn.is_acl_available()
        return bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16") or has_arm_bfloat16)
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
