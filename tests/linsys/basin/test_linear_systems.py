import functools
import gc
import itertools
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

from kuramoto_hf import inject_kuramoto, settle_steps
from linsys_hf import LoopedTransformer, LoopedTransformerConfig, basin, task
from linsys_hf._shared.errors import UserError
from linsys_hf.basin import Field, resuming
from linsys_hf.basin.linear_systems import sample_plane
from linsys_hf.basin.maps import get_float64_device
from linsys_hf.modeling.checkpoints import PUBLISHED_REPO
from tests.linsys.reference import ReferenceModel
from tests.linsys.support import (
    AUTHORS_DATA,
    DATA,
    HARD_SYSTEM,
    build_tiny_model,
    needs_authors_data,
    needs_cuda,
    run_on_two_processes,
)

EXPECTED = json.loads((DATA / "expected_field.json").read_text())
# Wide enough for the bundled model's settle times to vary.
WINDOW = {"res": 10, "loops": 40, "half_width": 8.0}


def assert_fields_equal(field, other):
    for name in ("answers", "settle_by_unknown", "converged"):
        assert np.array_equal(getattr(field, name), getattr(other, name)), name
    assert len(np.unique(field.settle)) > 1


def record_batch_sizes(model, interrupt_after=None):
    """Return a list to which the batch size of every loop is appended."""
    sizes = []

    def record(module, inputs, output):
        sizes.append(len(output))
        if len(sizes) == interrupt_after:
            raise KeyboardInterrupt

    model.block.register_forward_hook(record)
    return sizes


def test_plane_matches_the_authors():
    origin, axes = sample_plane(LoopedTransformerConfig(), 29)
    plane = dict(zip(("base", "u1", "u2"), (origin, *axes / (0.1 * 2048**0.5)), strict=True))
    for name, expected in load_file(DATA / "expected_plane_seed29.safetensors").items():
        torch.testing.assert_close(plane[name].float(), expected, atol=1e-7, rtol=0)


@needs_authors_data
def test_field_matches_the_authors():
    model = LoopedTransformer.from_checkpoint(AUTHORS_DATA / "small_trained.pt", num_attention_heads=6, num_unknowns=3)
    answers, settle = basin.settle_field(
        model, **{k: EXPECTED[k] for k in ("A", "b", "res", "loops", "half_width", "seed")}
    )
    assert answers.tolist() == EXPECTED["answers"]
    assert settle.tolist() == EXPECTED["settle"]


def test_metrics_match_the_authors():
    actual = (*basin.basin_entropy(EXPECTED["settle"]), basin.uncertainty_exponent(EXPECTED["settle"]).alpha)
    names = ("basin_entropy", "boundary_basin_entropy", "uncertainty_exponent")
    assert actual == pytest.approx([EXPECTED[name] for name in names])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_field_matches_the_reference_in_fewer_loops(bundled, device):
    window = {"res": 16, "loops": 128, "half_width": 8.0, "center": (1.0, -2.0), "seed": 3}
    answers, settle, by_unknown = ReferenceModel(bundled).compute_field(task.encode(*HARD_SYSTEM), **window)
    field = basin.compute_field(bundled.to(device), *HARD_SYSTEM, batch_size=50, **window)
    same = (field.answers == answers) & (field.settle == settle) & (field.settle_by_unknown == by_unknown).all(-1)
    assert same.mean() >= 0.995
    assert len(np.unique(settle)) > 2
    assert np.array_equal(field.correct, field.answers == 1 + 2 * 3)
    assert field.loops_run.mean() < 0.7 * 128


def test_snippet_of_the_authors_card_runs_with_only_its_import_changed(hub, authors_repo):
    hub.publish(PUBLISHED_REPO, authors_repo)
    model = basin.load(device="cpu")
    A, b, _ = task.sample_instance(np.random.default_rng(10))
    answers, settle = basin.settle_field(model, A, b, res=3, loops=6)
    expected = ReferenceModel(model).compute_field(task.encode(A, b), res=3, loops=6)
    assert (answers.tolist(), settle.tolist()) == (expected[0].tolist(), expected[1].tolist())


@pytest.mark.filterwarnings("error:.*uncompiled")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_loop_is_one_graph_and_gives_the_same_field(bundled, monkeypatch, backend):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=backend, fullgraph=True, **options))
    window = WINDOW | {"loops": 37, "batch_size": 30}
    assert_fields_equal(
        basin.compute_field(bundled, *HARD_SYSTEM, compile=True, **window),
        basin.compute_field(bundled, *HARD_SYSTEM, **window),
    )


@pytest.mark.filterwarnings("error:.*uncompiled")
def test_hook_registered_after_compilation_is_applied(bundled, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    window = {"res": 4, "loops": 6, "half_width": 8.0}
    before = basin.compute_field(bundled, *HARD_SYSTEM, compile=True, **window)
    bundled.block.mlp.register_forward_hook(lambda module, inputs, output: 0.5 * output)
    compiled, eager = (basin.compute_field(bundled, *HARD_SYSTEM, compile=flag, **window) for flag in (True, False))
    assert np.array_equal(compiled.settle_by_unknown, eager.settle_by_unknown)
    assert not np.array_equal(compiled.settle_by_unknown, before.settle_by_unknown)


def raise_in_backend(graph, inputs):
    raise RuntimeError("no Python.h")


def negate_in_backend(graph, inputs):
    return lambda *tensors: [-output for output in graph(*tensors)]


@pytest.mark.parametrize(("backend", "message"), [(raise_in_backend, "failed"), (negate_in_backend, "differs")])
def test_failed_or_wrong_compilation_falls_back_to_eager(bundled, monkeypatch, backend, message):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    window = {"res": 4, "loops": 6, "half_width": 8.0}
    with pytest.warns(UserWarning, match=f"{message}.*uncompiled"):
        field = basin.compute_field(bundled, *HARD_SYSTEM, compile=True, **window)
    assert_fields_equal(field, basin.compute_field(bundled, *HARD_SYSTEM, **window))


def test_kuramoto_blocks_apply_in_every_dtype(bundled, tmp_path):
    window = {"res": 4, "loops": 6, "half_width": 8.0}
    before = basin.compute_field(bundled, *HARD_SYSTEM, **window)
    torch.manual_seed(0)
    model = inject_kuramoto(bundled, layers=["block"], H=8, groups=2)
    assert_fields_equal(basin.compute_field(model, *HARD_SYSTEM, **window), before)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight) * weight.requires_grad)
    after = basin.compute_field(model, *HARD_SYSTEM, **window)
    assert not np.array_equal(after.settle_by_unknown, before.settle_by_unknown)
    assert "adapters" in after.settings.model
    for context in (settle_steps(model, 1), model.disable_adapter()):
        with context:
            single, double = (
                basin.compute_field(model, *HARD_SYSTEM, dtype=dtype, **window) for dtype in (None, "float64")
            )
        assert np.array_equal(single.settle_by_unknown, double.settle_by_unknown)
    assert_fields_equal(double, before)


def test_hook_on_the_whole_model_is_applied(bundled):
    def prefer_twos(module, inputs, output):
        output.logits[..., 2] += 1e6

    bundled.register_forward_hook(prefer_twos)
    assert (basin.settle_field(bundled, *HARD_SYSTEM, res=2, loops=3)[0] == 26).all()


def test_zoom_switches_to_float64_without_changing_the_model(bundled):
    window = {"res": 6, "loops": 8}
    field = basin.compute_field(bundled, *HARD_SYSTEM, half_width=8.0, **window)
    for _ in range(15):
        field = basin.compute_field(bundled, *HARD_SYSTEM, **window, **basin.zoom_window(field, 3))
    assert field.settings.half_width == pytest.approx(8 / 3**15)
    assert (field.settings.dtype, bundled.dtype) == ("float64", torch.float32)
    assert len(np.unique(field.settle)) > 1
    reference = ReferenceModel(bundled.double()).compute_field(
        task.encode(*HARD_SYSTEM), **window, half_width=field.settings.half_width, center=field.settings.center
    )
    assert np.array_equal(field.settle, reference[1])


def test_half_precision_is_used_only_on_request(bundled):
    recorded = set()
    bundled.block.mlp.register_forward_hook(lambda module, inputs, output: recorded.add(output.dtype))
    assert basin.compute_field(bundled, *HARD_SYSTEM, res=2, loops=2).settings.dtype == "float32"
    assert recorded == {torch.float32}
    assert basin.compute_field(bundled, *HARD_SYSTEM, res=2, loops=2, dtype=torch.bfloat16).settings.dtype == "bfloat16"
    assert torch.bfloat16 in recorded


def test_lyapunov_field_matches_the_autograd_jacobian():
    model = build_tiny_model(num_unknowns=3).double()
    actual = basin.lyapunov_field(model, *HARD_SYSTEM, res=2, half_width=1.0, loops=4)
    (origin, axes), input_ids = sample_plane(model.config, 29), torch.from_numpy(task.encode(*HARD_SYSTEM))[None]
    model.config.grad_loops = 4

    def compute_final_state(shift):
        slots = (origin + axes[0] - axes[1] + (shift[0] * axes[0] + shift[1] * axes[1]) / axes[0].norm())[None]
        start = torch.nn.functional.pad(slots, (0, 0, 19, 0))
        return model(input_ids, loops=4, initial_state=start).last_hidden_state.flatten()

    jacobian = torch.autograd.functional.jacobian(compute_final_state, torch.zeros(2).double(), vectorize=True)
    assert actual[1, 0] == pytest.approx(torch.linalg.matrix_norm(jacobian, 2).log().item() / 4, abs=1e-5)


def test_interrupted_run_resumes_without_repeating_finished_pixels(bundled, tmp_path):
    uninterrupted = basin.compute_field(bundled, *HARD_SYSTEM, batch_size=20, **WINDOW)
    sizes = record_batch_sizes(bundled, interrupt_after=100)
    with pytest.raises(KeyboardInterrupt):
        basin.compute_field(bundled, *HARD_SYSTEM, batch_size=20, resume=tmp_path, **WINDOW)
    with pytest.raises(UserError, match="differs in seed"):
        basin.compute_field(bundled, *HARD_SYSTEM, resume=tmp_path, seed=1, **WINDOW)
    with (
        bundled.block.register_forward_hook(lambda module, inputs, output: 1.1 * output),
        pytest.raises(UserError, match="step function"),
    ):
        basin.compute_field(bundled, *HARD_SYSTEM, resume=tmp_path, **WINDOW)
    before = sum(sizes)
    assert_fields_equal(basin.compute_field(bundled, *HARD_SYSTEM, resume=tmp_path, **WINDOW), uninterrupted)
    assert sum(sizes) - before < 0.7 * uninterrupted.loops_run.sum()
    assert not list(tmp_path.iterdir())


def test_progress_is_saved_during_the_run(bundled, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "SAVE_INTERVAL_SECONDS", 0)
    recorded = []
    bundled.register_forward_hook(lambda *call: recorded.append(any(tmp_path.glob("*.npz"))))
    basin.compute_field(bundled, *HARD_SYSTEM, res=2, loops=2, batch_size=1, resume=tmp_path)
    assert recorded[-1]


def test_memory_is_independent_of_loops_and_resolution():
    def measure_last_loop_memory(res, loops):
        """Return the bytes in all tensors, and in what NumPy and Python have allocated for this run."""
        model, calls, byte_counts = build_tiny_model(num_unknowns=3), itertools.count(1), []

        def measure(*call):
            if next(calls) == 2 + loops * res**2 // 64:
                gc.collect()
                byte_counts.append(tracemalloc.get_traced_memory()[0])
                byte_counts.append(sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor))

        model.block.register_forward_hook(measure)
        tracemalloc.start()
        basin.compute_field(model, *HARD_SYSTEM, res=res, loops=loops, batch_size=64, early_exit=False)
        tracemalloc.stop()
        return byte_counts[0] + byte_counts[1]

    one_batch = 64 * 22 * 16 * 4
    baseline = measure_last_loop_memory(8, 4)
    assert measure_last_loop_memory(8, 100) < baseline + one_batch
    assert measure_last_loop_memory(48, 4) < baseline + one_batch + 100 * 48**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"res": 4097}, "limit of 4096"),
        ({"res": 1}, "from 2"),
        ({"loops": 100_001}, "100,000"),
        ({"half_width": 0.0}, "positive"),
        ({"half_width": 1e-14}, "even float64"),
        ({"half_width": 1e-6, "dtype": torch.float32}, "Use float64"),
        ({"center": (0.0, float("nan"))}, "finite"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_invalid_request_is_rejected_before_any_loop(bundled, options, message):
    sizes = record_batch_sizes(bundled)
    with pytest.raises(UserError, match=message):
        basin.settle_field(bundled, *HARD_SYSTEM, **options)
    assert sizes == []


def test_field_round_trips_and_is_not_overwritten(bundled, tmp_path):
    field = basin.compute_field(bundled, *HARD_SYSTEM, **WINDOW)
    field.save(tmp_path / "field.npz")
    loaded = Field.load(tmp_path / "field.npz")
    assert_fields_equal(loaded, field)
    assert (loaded.settings, loaded.measures()) == (field.settings, field.measures())
    assert np.array_equal(np.load(tmp_path / "field.npz")["settle"], field.settle)
    with pytest.raises(FileExistsError):
        field.save(tmp_path / "field.npz")


def test_field_of_format_1_loads_and_other_files_are_rejected(tmp_path):
    field, stored = Field.load(DATA / "field_v1.npz"), dict(np.load(DATA / "field_v1.npz"))
    assert (field.settings.A, field.settings.res) == (HARD_SYSTEM[0], 10)
    for name in stored.keys() - {"header"}:
        assert np.array_equal(getattr(field, name), stored[name]), name
    np.savez(tmp_path / "new.npz", **stored | {"header": str(stored["header"]).replace('"version": 1', '"version": 3')})
    np.savez(tmp_path / "other.npz", settle=field.settle)
    (tmp_path / "cut.npz").write_bytes((DATA / "field_v1.npz").read_bytes()[:500])
    for name, message in {"new": "format 3", "other": "not a settle field", "cut": "corrupt"}.items():
        with pytest.raises(UserError, match=message):
            Field.load(tmp_path / f"{name}.npz")


def test_two_processes_split_the_pixels_and_give_the_same_field(bundled, tmp_path):
    script = tmp_path / "distributed.py"
    script.write_text(f"""
import torch
from linsys_hf import basin, cli

model, sizes = basin.load("bundled"), []
model.block.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
field = basin.compute_field(model, *{HARD_SYSTEM}, **{WINDOW})
assert torch.distributed.get_world_size() == 2
assert 0.3 < sum(sizes) / field.loops_run.sum() < 0.7
field.save({str(tmp_path)!r} + f"/{{torch.distributed.get_rank()}}.npz")
cli.main(["basin", "1 1 0 0; 0 1 2 2; 1 2 1 2", "--model", "bundled", "--res", "10",
          "--loops", "40", "--half_width", "8", "--output_dir", {str(tmp_path)!r}])
""")
    run_on_two_processes(script)
    single_process = basin.compute_field(bundled, *HARD_SYSTEM, **WINDOW)
    for name in ("0", "1", "field"):
        assert_fields_equal(Field.load(tmp_path / f"{name}.npz"), single_process)


def test_partial_map_of_format_1_resumes(bundled, tmp_path):
    window, sizes = {"res": 6, "loops": 8, "half_width": 8.0}, record_batch_sizes(bundled)
    resumed = basin.compute_field(
        bundled, *HARD_SYSTEM, resume=shutil.copytree(DATA / "partial_v1", tmp_path / "a"), **window
    )
    assert sum(sizes) < 0.7 * 36 * 8
    assert_fields_equal(resumed, basin.compute_field(bundled, *HARD_SYSTEM, **window))


def test_map_runs_uncompiled_without_a_compiler(bundled, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="uncompiled"):
        field = basin.compute_field(bundled, *HARD_SYSTEM, compile=True, **WINDOW)
    assert_fields_equal(field, basin.compute_field(bundled, *HARD_SYSTEM, **WINDOW))


def test_model_outputs_are_never_cast_to_float64_on_the_device(bundled, tmp_path):
    class WithoutFloat64(torch.overrides.TorchFunctionMode):
        """As on an Apple GPU, where whatever comes from the weights stays until `cpu` is called."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.cpu:
                return result.clone()
            if any(getattr(each, "on_gpu", False) for each in tree_leaves((args, kwargs))):
                for tensor in filter(torch.is_tensor, tree_leaves(result)):
                    assert tensor.dtype != torch.float64, function
                    tensor.on_gpu = True
            return result

    bundled.wte.weight.on_gpu = True
    with WithoutFloat64():
        field = basin.compute_field(bundled, *HARD_SYSTEM, res=3, loops=8, batch_size=4, resume=tmp_path)
        with pytest.raises(AssertionError):
            bundled(torch.from_numpy(task.encode(*HARD_SYSTEM))[None]).logits.double()
    assert field.correct.any()
    assert get_float64_device(torch.device("mps")).type == "cpu"
