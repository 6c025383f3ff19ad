"""Paths and builders shared by the test modules."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from linsys_hf import LoopedTransformer, LoopedTransformerConfig, task

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parents[2]
AUTHORS_DATA = ROOT.parent / "shared" / "linsys"
needs_authors_data = pytest.mark.skipif(not AUTHORS_DATA.exists(), reason="the authors' reference files are absent")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Every row has several unknowns, so substitution cannot begin. The solution is [1, 2, 0].
HARD_SYSTEM = [[1, 1, 0], [0, 1, 2], [1, 2, 1]], [0, 2, 2]


def build_tiny_model(**fields):
    """Randomize every weight, including biases and gains, so that a dropped or swapped one is detected."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_unknowns": 2, "num_loops": 3, "grad_loops": 2}
    model = LoopedTransformer(LoopedTransformerConfig(**sizes | fields))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model.eval()


def build_batch(model, size=3):
    """Return input IDs, answers and an initial state."""
    config = model.config
    A, b, x = task.sample_batch(np.random.default_rng(0), size, n=config.num_unknowns, p=config.modulus)
    input_ids = torch.from_numpy(task.encode(A, b, config.modulus))
    return input_ids, torch.from_numpy(x), model.sample_initial_state(input_ids, torch.Generator().manual_seed(0))


def assert_logits_match_authors(model, loops=(4,)):
    expected = load_file(DATA / "expected_logits.safetensors", device=str(model.device))
    start = torch.nn.functional.pad(expected["initial_slots"], (0, 0, 89, 0))
    for count in loops:
        with torch.no_grad():
            logits = model(expected["input_ids"], loops=count, initial_state=start).logits
        torch.testing.assert_close(logits[:, -8:].float(), expected[f"slot_logits_{count}"], atol=1e-4, rtol=0)


def run_on_two_processes(*argv):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    process = subprocess.run([*launcher, "--nproc_per_node", "2", *map(str, argv)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
