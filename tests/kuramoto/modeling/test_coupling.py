import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kuramoto_hf import KuramotoBlock, settle_steps
from kuramoto_hf.modeling import coupling
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.ops.solver import Schedule
from tests.kuramoto.modeling.coupled import build_coupled_block
from tests.kuramoto.modeling.reference import compute_reference_output
from tests.kuramoto.modeling.test_block import compute_output_and_gradients


@pytest.mark.parametrize("fused", [False, True])
@given(
    length=st.integers(1, 7),
    view=st.sampled_from(["all", "causal", "any"]),
    dynamics=st.sampled_from(["free", "stable", "original"]),
    steps=st.integers(1, 4),
    grad_steps=st.integers(0, 3),
    seed=st.integers(0, 100),
)
def test_output_and_gradients_match_reference(fused, length, view, dynamics, steps, grad_steps, seed):
    block = build_coupled_block(dynamics=dynamics, steps=steps, grad_steps=grad_steps)
    torch.manual_seed(seed)
    h, visible = torch.randn(2, length, 6, dtype=torch.float64), torch.ones(2, length, length, dtype=torch.bool)
    if view != "all":
        visible = visible.tril() if view == "causal" else (torch.rand(visible.shape) < 0.5) | torch.eye(length).bool()
    context = {"attention_mask": visible[:, None]} if view == "any" else {"is_causal": view == "causal"}

    def compute_expected(h):
        return torch.stack(
            [compute_reference_output(block, row, visible=seen) for row, seen in zip(h, visible, strict=True)]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coupling, "MAX_STORED_KEYS", 0 if fused else 512)
        actual = compute_output_and_gradients(lambda h: block(h, **context), block, h)
    torch.testing.assert_close(actual, compute_output_and_gradients(compute_expected, block, h))


def test_new_coupled_block_is_exactly_the_identity():
    h = torch.randn(2, 5, 6)
    assert torch.equal(KuramotoBlock(6, couple_tokens=True)(h), h)


def test_each_step_propagates_one_link_further():
    block, h = build_coupled_block(), torch.randn(1, 12, 6, dtype=torch.float64)
    visible = (torch.eye(12) + torch.diag(torch.ones(11), -1)).bool()[None, None]

    def count_reached_tokens(steps):
        effect = torch.func.jacrev(lambda h: block(h, steps, attention_mask=visible)[0, -1])(h)
        return int(effect.abs().sum((0, 1, 3)).count_nonzero())

    assert [count_reached_tokens(steps) - count_reached_tokens(1) for steps in (2, 3, 6)] == [1, 2, 5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fused", [False, True])
def test_fully_padded_sequence_stays_finite_in_half_precision(dtype, fused, monkeypatch):
    monkeypatch.setattr(coupling, "MAX_STORED_KEYS", 0 if fused else 512)
    block, mask = build_coupled_block().float(), torch.tensor([[0, 0, 0], [0, 1, 1]])
    with torch.autocast("cpu", dtype):
        results = compute_output_and_gradients(
            lambda h: block(h, attention_mask=mask, is_causal=True), block, torch.randn(2, 3, 6).to(dtype)
        )
    assert all(result.isfinite().all() for result in results)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        results = result if isinstance(result, (tuple, list)) else [result]
        self.size = max([self.size, *(each.numel() for each in results if torch.is_tensor(each))])
        return result


def measure_tensor_sizes(block, h, **inputs):
    """Return the element count of the largest tensor of a forward pass, and the total that autograd saves."""
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with LargestTensor() as largest, hooks:
        block(h, **inputs)
    return torch.tensor([largest.size, sum(saved)])


@pytest.mark.parametrize("is_causal", [False, True])
def test_training_on_4096_tokens_allocates_no_quadratic_tensor(is_causal):
    block, h = build_coupled_block(H=32, steps=1).float(), torch.randn(1, 4096, 6)
    with LargestTensor() as largest:
        block(h, is_causal=is_causal).sum().backward()
    assert 4096 * 128 <= largest.size < 4096**2 / 4


def test_saved_activations_do_not_grow_with_steps():
    def count_saved_elements(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            build_coupled_block()(torch.randn(1, 20, 6, dtype=torch.float64), steps)
        return sum(sizes)

    assert count_saved_elements(20) == count_saved_elements(200) > 0


def test_tolerance_stops_each_sequence_independently():
    block, h = build_coupled_block(dynamics="stable"), torch.randn(6, 5, 6, dtype=torch.float64)
    h[0] = h[0, 0]
    step_counts = [len(list(build_system(block, row[None]).iter_states(200, tolerance=1e-6))) for row in h]
    assert min(step_counts) < max(step_counts) < 200
    with settle_steps(block, 200, tolerance=1e-6):
        together = block(h)
    alone = torch.cat([block(row[None], steps) for row, steps in zip(h, step_counts, strict=True)])
    torch.testing.assert_close(together, alone, atol=1e-12, rtol=0)


def build_system(block, h):
    return block.build_system(h, AttentionMask.from_attention_mask(None, False, h))[0]


def build_multistable_block():
    """Its coupling is stronger than its drive, so the final state depends on the initial state."""
    block = build_coupled_block(steps=2)
    block.J.data *= 20
    return block


def test_each_sequence_keeps_the_initial_state_of_lowest_energy():
    block, h = build_multistable_block(), torch.randn(8, 5, 6, dtype=torch.float64)
    system = build_system(block, h)
    ends = [list(system._replace(start=start).iter_states(2))[-1] for start in system.list_initial_states(6, seed=3)]
    chosen = torch.stack([system.compute_energy(x).view(8, 5).mean(1) for x in ends]).argmin(0)
    assert len(set(chosen.tolist())) > 1
    expected = torch.stack([ends[start].unflatten(-1, (8, 5))[:, :, row] for row, start in enumerate(chosen)], dim=2)
    torch.testing.assert_close(system.solve(Schedule(2, starts=6, seed=3), 0).x, expected.flatten(2))


def test_random_initial_states_depend_on_seed_and_not_on_batch():
    block, h = build_multistable_block(), torch.randn(8, 5, 6, dtype=torch.float64)
    with settle_steps(block, 2, starts=6):
        together, alone = block(h), torch.cat([block(row[None]) for row in h])
    torch.testing.assert_close(together, alone)
    with settle_steps(block, 2, starts=6, seed=1):
        assert not torch.allclose(block(h), together)


def test_hidden_states_of_rank_4_raise():
    with pytest.raises(ValueError, match=r"\(batch, tokens, width\)"):
        build_coupled_block()(torch.randn(2, 3, 3, 6))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("length", [40, 600])
def test_cuda_matches_cpu(length):
    block, h = build_coupled_block().float(), torch.randn(2, length, 6)
    expected = block(h, is_causal=True)
    torch.testing.assert_close(block.cuda()(h.cuda(), is_causal=True).cpu(), expected, atol=1e-3, rtol=1e-3)
