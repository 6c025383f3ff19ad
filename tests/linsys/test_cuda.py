"""CUDA graphs and compilation on a GPU. A fallback to eager execution warns, which fails these tests."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from linsys_hf import basin, evaluate
from linsys_hf._shared import cuda_graphs
from linsys_hf._shared.cuda_graphs import CudaGraphFunction
from linsys_hf.training.trainer import LinsysTrainer
from tests.linsys.support import HARD_SYSTEM, needs_cuda
from tests.linsys.training.test_training import COMPARABLE, run_training

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error:.*the loop runs")]
WINDOW = {"res": 12, "loops": 70, "half_width": 8.0, "batch_size": 50}


@pytest.fixture
def replays(monkeypatch):
    """Grows by one entry for each replay of a graph."""
    replays, replay = [], cuda_graphs._Graph.replay
    monkeypatch.setattr(cuda_graphs._Graph, "replay", lambda *args: replays.append(None) or replay(*args))
    return replays


@pytest.fixture
def fresh_accelerate_state():
    """accelerate keeps the device of the first Trainer for the whole process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def compute_agreement(field, other):
    return ((field.answers == other.answers) & (field.settle == other.settle)).mean()


def test_cuda_graph_replays_each_signature_with_new_inputs(replays):
    function = CudaGraphFunction(lambda x, power: [x**power])
    inputs = [(torch.randn(size, device="cuda"), power) for _ in range(4) for size in (3, 5) for power in (2, 3)]
    outputs = [function(x, power=power)[0] for x, power in inputs]
    torch.testing.assert_close(outputs, [x**power for x, power in inputs])
    assert len(replays) == 12


@pytest.mark.parametrize("defect", ["synchronization", "side effect"])
def test_cuda_graph_falls_back_for_a_function_that_cannot_be_replayed(defect):
    calls = []

    def scale(x):
        calls.append(None)
        return [x * (x.sum().item() if defect == "synchronization" else len(calls))]

    function, x = CudaGraphFunction(scale), torch.ones(2, device="cuda")
    function(x)
    with pytest.warns(UserWarning, match="capture failed"):
        function(x)
    assert function(x)[0].tolist() == [2 if defect == "synchronization" else len(calls)] * 2
    assert torch.randn(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"dtype": "float64"}], ids=str)
def test_cuda_field_uses_graphs_and_matches_the_cpu(bundled, replays, options):
    expected = basin.compute_field(bundled, *HARD_SYSTEM, **WINDOW)
    assert compute_agreement(basin.compute_field(bundled.cuda(), *HARD_SYSTEM, **WINDOW, **options), expected) > 0.98
    assert replays


def test_cuda_field_in_bfloat16_uses_graphs(bundled, replays):
    assert basin.compute_field(bundled.cuda(), *HARD_SYSTEM, **WINDOW, dtype="bfloat16").correct.mean() > 0.9
    assert replays


def test_cuda_hook_runs_in_every_loop(bundled, replays):
    calls = []
    bundled.cuda().block.register_forward_hook(lambda *args: calls.append(None))
    assert bundled.solve(*HARD_SYSTEM).loops == len(calls)
    assert not replays


def test_cuda_evaluation_with_an_adapter_uses_graphs_and_matches_the_cpu(bundled, replays):
    torch.manual_seed(0)
    model = get_peft_model(bundled, LoraConfig(target_modules=["c_attn"], init_lora_weights=False, lora_alpha=16))
    expected = evaluate(model, 200, [2, 7, 30], batch_size=64)
    assert evaluate(model.cuda(), 200, [2, 7, 30], batch_size=64).accuracy == pytest.approx(expected.accuracy, abs=0.02)
    assert replays


def test_cuda_map_of_a_diverging_complex_function_matches_the_cpu():
    cpu, cuda = (
        basin.settle_map(
            torch.square, lambda z: z.abs() < 0.5, torch.tensor(0j, device=device), (1, 1j), res=20, loops=41
        )
        for device in ("cpu", "cuda")
    )
    assert np.array_equal(cuda.diverged, cpu.diverged)
    assert compute_agreement(cuda, cpu) > 0.98


@pytest.mark.usefixtures("fresh_accelerate_state")
def test_cuda_training_with_graphs_matches_eager_and_resumes(tmp_path, replays, monkeypatch):
    flags = f"{COMPARABLE} --preset small --curriculum_steps 2 --micro_batch_size 4 --max_steps 12 --eval_steps 99"
    graphed = run_training(tmp_path / "graphed", flags, device="")
    assert len(replays) > 4
    resume = f"--resume_from_checkpoint {tmp_path / 'graphed' / 'checkpoint-2'}"
    torch.testing.assert_close(run_training(tmp_path / "resumed", f"{flags} {resume}", device=""), graphed)
    monkeypatch.setattr(LinsysTrainer, "_can_use_cuda_graph", lambda *args: False)
    torch.testing.assert_close(run_training(tmp_path / "eager", flags, device=""), graphed, atol=1e-4, rtol=0)
