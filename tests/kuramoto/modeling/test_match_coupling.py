"""Match coupling compares each token with the other text of a pair."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

from kuramoto_hf import KuramotoBlock, inject_kuramoto, settle_steps, trace
from kuramoto_hf.analysis.tracing import disable_coupling
from kuramoto_hf.comparison.baselines import count_block_parameters
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.modeling.match_block import MatchBlock
from kuramoto_hf.ops import graph, matching
from tests.kuramoto.modeling.coupled import assert_outputs_close, build_coupled_model, compute_output, sample_token_ids
from tests.kuramoto.modeling.test_coupling import measure_tensor_sizes

SEPARATOR = 2


def build_model(family="bert", layers=(0, 1), **options):
    return build_coupled_model(family, layers, coupling="match", **options)


def sample_pair(*lengths, seed=0):
    ids = sample_token_ids(1, sum(lengths) + len(lengths), seed=seed)
    ids[0, (torch.tensor(lengths) + 1).cumsum(0) - 1] = SEPARATOR
    return ids


@given(st.lists(st.integers(0, 70), min_size=1, max_size=3), st.integers(0, 3), st.integers(0, 3), st.integers(1, 200))
def test_matches_and_windows_equal_their_definitions(lengths, left_padding, right_padding, window):
    ids = F.pad(sample_pair(*lengths), (left_padding, right_padding))
    positions = torch.arange(length := ids.shape[1])[None]
    first, last = (positions - window).clamp_min(0), (positions + window).clamp_max(length - 1)
    layout = matching.TextLayout(F.one_hot(ids).double(), first, last, ids != 0)
    sampled = torch.randn(1, length, 11, dtype=torch.float64, generator=torch.Generator().manual_seed(length))
    u, key_logits, values = sampled.split([3, 4, 4], dim=-1)
    with mock.patch.object(graph, "MATCH_CHUNK_SIZE", 50), mock.patch.object(matching, "MAX_STORED_TOKENS", 70):
        actual = *layout.compare_texts(u, key_logits, values), layout.sum_windows(u), layout.subtract_mean(u)

    texts = {left_padding + sum(lengths[:i]) + i + j: i for i, size in enumerate(lengths) for j in range(size + 1)}
    for token in list(texts)[::7]:
        visible = [other for other in texts if abs(other - token) <= window]
        others = [other for other in visible if texts[other] != texts[token]]
        cosines = F.cosine_similarity(u[0, token], u[0, others], dim=-1)
        logits = key_logits[0, others] + torch.outer(cosines, u.new_tensor(matching.HEAD_COSINE_SCALES))
        comparison = u.new_tensor([max([0.0, *cosines.tolist()])]), (logits.softmax(0) * values[0, others]).sum(0)
        sums = torch.zeros(3, len(matching.DECAY_LENGTHS), 2, dtype=torch.float64)
        for other in visible:
            if texts[other] == texts[token] and 0 < (distance := abs(other - token)) <= matching.WINDOW_RADIUS:
                weights = [math.exp((1 - distance) / decay) / math.sqrt(decay) for decay in matching.DECAY_LENGTHS]
                sums[..., int(other > token)] += torch.outer(u[0, other], u.new_tensor(weights))
        expected = *comparison, sums.flatten(1).T.flatten(), u[0, token] - u[0, visible].mean(0)
        torch.testing.assert_close(tuple(each[0, token] for each in actual), expected)


def test_chunks_have_the_exact_gradient(monkeypatch):
    monkeypatch.setattr(matching, "MAX_STORED_TOKENS", 0)
    monkeypatch.setattr(graph, "MATCH_CHUNK_SIZE", 4)
    ids = sample_pair(3, 4)
    layout = matching.TextLayout(F.one_hot(ids), torch.tensor([[0]]), torch.tensor([[8]]), ids != 0)
    sampled = torch.randn(3, 1, 9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda inputs: layout.compare_texts(*inputs), sampled.requires_grad_())


@pytest.mark.parametrize(("family", "attention"), [("bert", "sdpa"), ("bert", "eager"), ("modernbert", "sdpa")])
def test_output_does_not_depend_on_the_batch(family, attention):
    model, pairs = build_model(family, attention=attention), [sample_pair(3, 12), sample_pair(2, 5, seed=1)]
    ids = torch.nn.utils.rnn.pad_sequence([pair[0] for pair in pairs], batch_first=True)
    together = compute_output(model, ids, attention_mask=(ids != 0).long())
    for row, pair in zip(together, pairs, strict=True):
        assert_outputs_close(row[None, : pair.shape[1]], compute_output(model, pair))
    with disable_coupling(model):
        assert not torch.allclose(compute_output(model, pairs[0]), together[:1], atol=1e-2)


def test_packed_pairs_equal_separate_pairs():
    model, pairs = build_model(), [sample_pair(3, 6), sample_pair(2, 5, seed=1)]
    mask = torch.block_diag(*(torch.ones(pair.shape[1], pair.shape[1]) for pair in pairs)).bool()[None, None]
    positions = torch.cat([torch.arange(pair.shape[1]) for pair in pairs])[None]
    actual = compute_output(model, torch.cat(pairs, dim=1), attention_mask=mask, position_ids=positions)
    assert_outputs_close(actual, torch.cat([compute_output(model, pair) for pair in pairs], dim=1))


def test_training_takes_linear_memory():
    def measure_sizes(length):
        block, h = MatchBlock(8, couple_tokens=True, coupling="match"), torch.randn(1, length, 8, requires_grad=True)
        return measure_tensor_sizes(block, h, embeddings=torch.randn(1, length, 8))

    assert (measure_sizes(4096) <= 4.1 * measure_sizes(1024)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fully_padded_sequence_has_finite_gradients_in_half_precision(dtype):
    block = next(iter_blocks(build_model()))[2].float()
    h = torch.randn(2, 5, 16, dtype=dtype, requires_grad=True)
    output = block(h, attention_mask=torch.tensor([[1] * 5, [0] * 5]), embeddings=h.detach())
    output.float().square().mean().backward()
    assert all(tensor.isfinite().all() for tensor in (output, h.grad, *(each.grad for each in block.parameters())))


def test_new_blocks_are_the_identity_and_only_those_of_an_encoder_match():
    base = build_model("t5", None).unload()
    inputs = {"ids": sample_pair(3, 6), "decoder_input_ids": sample_token_ids(1, 3)}
    expected = compute_output(base, **inputs)
    model = inject_kuramoto(base, couple_tokens=True, coupling="match")
    assert torch.equal(compute_output(model, **inputs), expected)
    assert [type(block) for *_, block in iter_blocks(model)] == [MatchBlock] * 3 + [KuramotoBlock] * 2


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_default_size_is_the_largest_within_that_of_lora(model_type):
    def build_base():
        with torch.device("meta"):
            return AutoModel.from_config(AutoConfig.for_model(model_type))

    def count_parameters(**settings):
        model = inject_kuramoto(build_base(), couple_tokens=True, coupling="match", **settings)
        return count_block_parameters(model), model.active_peft_config.H

    lora = get_peft_model(build_base(), LoraConfig(r=8, target_modules="all-linear", exclude_modules=r"pooler.*"))
    count, H = count_parameters()
    assert count <= lora.get_nb_trainable_parameters()[0] < count_parameters(H=H + 1)[0]


def test_steps_apply_to_the_oscillators_that_trace_records():
    model, ids = build_model(), sample_pair(3, 6)
    with settle_steps(model, 7):
        assert [len(each.states) for each in trace(model, {"input_ids": ids})] == [7, 7]
        output = compute_output(model, ids)
    assert not torch.allclose(output, compute_output(model, ids))


def test_layers_compile_into_one_graph():
    model, ids = build_model(), sample_pair(3, 6)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_outputs_close(compiled(input_ids=ids)[0], model(input_ids=ids)[0])


def test_unsupported_models_and_settings_raise():
    with pytest.raises(ValueError, match="all layers are causal"):
        build_model("llama")
    with pytest.raises(ValueError, match="drive_noise is not supported"):
        build_model(drive_noise=0.5)
    with pytest.raises(ValueError, match="requires inject_kuramoto"):
        KuramotoBlock(8, couple_tokens=True, coupling="match")
