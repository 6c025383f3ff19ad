from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from linsys_hf import LoopedTransformer, WrongAnswerWarning, evaluate, task
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.checkpoints import BUNDLED_DIRECTORY, PUBLISHED_REPO
from linsys_hf.modeling.solving import make_multi_step_function
from tests.linsys.support import HARD_SYSTEM, build_tiny_model, needs_cuda


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    "system",
    [
        HARD_SYSTEM,
        ("1 1 0 | 0; 0 1 2 | 2; 1 2 1 | 2",),
        ([[4, -2, 3 * 10**30, 0], [0, 1, -1, 5], [1, 2, 1, -1]],),
        (torch.tensor(HARD_SYSTEM[0]), np.array(HARD_SYSTEM[1], dtype=float)[:, None]),
    ],
)
def test_bundled_model_solves_a_system_that_needs_elimination(bundled, system, device):
    solution = bundled.to(device).solve(*system)
    assert solution.x.tolist() == solution.exact.tolist() == [1, 2, 0]
    assert solution.correct is solution.converged is True
    assert solution.settle_time < solution.loops < 512


@pytest.mark.filterwarnings("ignore::linsys_hf.WrongAnswerWarning")
def test_batched_answers_match_single_answers(bundled):
    A, b, _ = task.sample_batch(np.random.default_rng(0), 6, n=3)
    batched = bundled.solve(A.reshape(2, 3, 3, 3), b.reshape(2, 3, 3))
    single = [bundled.solve(*system) for system in zip(A, b, strict=True)]
    assert batched.x.reshape(6, 3).tolist() == [solution.x.tolist() for solution in single]
    assert batched.settle_time.ravel().tolist() == [solution.settle_time for solution in single]


def test_wrong_answer_is_reported():
    with pytest.warns(WrongAnswerWarning):
        solution = build_tiny_model(num_unknowns=3).solve(*HARD_SYSTEM, max_loops=2)
    assert not solution.correct
    assert "WRONG" in str(solution)
    assert "not converged" in str(solution)
    assert solution.exact.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ((np.ones((3, 3)), [0, 0, 0]), "singular"),
        ((np.eye(2), [0, 0]), "3 unknowns, but this has 2"),
        ((np.eye(3),), "Pass A and b"),
    ],
)
def test_unsupported_system_is_rejected(bundled, system, message):
    with pytest.raises(UserError, match=message):
        bundled.solve(*system)


def test_bundled_model_has_the_size_provenance_and_accuracy_of_its_card(bundled):
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.iterdir()) < 1_000_000
    assert "not the published" in bundled.config.provenance
    result = evaluate(bundled, 1000, [1, 16], seed=1)
    assert result.accuracy[0] < 0.9
    assert result.accuracy[1] >= 0.98
    assert result.elimination_accuracy[1] >= 0.95


def test_evaluation_matches_a_forward_pass(bundled):
    bundled.config.init_std = 0.0
    A, b, x = task.sample_batch(np.random.default_rng(5), 150, "test", n=3)
    hard = task.needs_elimination(A)
    result = evaluate(bundled, 150, [40, 2, 3], seed=5, batch_size=32)
    assert (result.loops, result.systems_needing_elimination) == ([2, 3, 40], hard.sum())
    for column, loops in enumerate(result.loops):
        with torch.no_grad():
            logits = bundled(torch.from_numpy(task.encode(A, b)), loops=loops).logits
        correct = (logits[:, -3:, :3].argmax(-1).numpy() == x).all(1)
        actual = [
            accuracies[column]
            for accuracies in (result.accuracy, result.substitution_accuracy, result.elimination_accuracy)
        ]
        assert actual == [correct.mean(), correct[~hard].mean(), correct[hard].mean()]


def test_adapter_applies_without_dropout_and_the_mode_is_restored(bundled):
    before = evaluate(bundled, 64, 8)
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["c_attn"], init_lora_weights=False, lora_alpha=64, lora_dropout=0.5)
    model = get_peft_model(bundled, lora).train()
    assert evaluate(model, 64, 8) == evaluate(model, 64, 8) != before
    assert all(module.training for module in model.modules())
    with model.disable_adapter():
        assert evaluate(model, 64, 8) == before


@pytest.mark.pretrained
def test_published_weights_solve_the_instances_of_the_paper():
    try:
        model = LoopedTransformer.from_pretrained(PUBLISHED_REPO)
    except OSError as error:
        pytest.skip(f"the published weights are unavailable: {error}")
    for seed in (0, 10):
        A, b, x = task.sample_instance(np.random.default_rng(seed))
        assert model.solve(A, b).x.tolist() == x.tolist()


@pytest.mark.filterwarnings("ignore::linsys_hf.WrongAnswerWarning")
def test_solving_with_a_hook_calls_the_model_in_every_loop_and_gives_the_same_result(bundled):
    A, b, _ = task.sample_batch(np.random.default_rng(1), 20, n=3)
    assert make_multi_step_function(bundled) is not None
    expected, states = bundled.solve(A, b, max_loops=30), []
    bundled.register_forward_hook(lambda module, inputs, output: states.append(output.last_hidden_state))
    actual = bundled.solve(A, b, max_loops=30)
    assert len(states) == actual.loops.max()
    assert not any(state.is_inference() for state in states)
    for name in "x", "settle_time", "loops", "converged":
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), name


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_replaced_forward_is_applied(bundled, owner, monkeypatch):
    def prefer_twos(model, *args, **kwargs):
        output = model.stock_forward(*args, **kwargs)
        output.logits[..., 2] += 1e4
        return output

    if owner == "instance":
        bundled.forward = partial(prefer_twos, bundled)
    else:
        monkeypatch.setattr(type(bundled), "forward", prefer_twos)
    with pytest.warns(WrongAnswerWarning):
        assert bundled.solve(*HARD_SYSTEM, max_loops=8).x.tolist() == [2, 2, 2]


def test_model_is_trainable_after_solving(bundled):
    bundled.solve(*HARD_SYSTEM)
    input_ids = torch.from_numpy(task.encode(*HARD_SYSTEM))[None]
    bundled.requires_grad_()(input_ids, labels=torch.tensor([[0, 0, 0]])).loss.backward()
    assert bundled.block.attn.c_attn.weight.grad.any()
