import math
import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel

from kuramoto_hf import KuramotoBlock, inject_kuramoto, settle_steps, trace
from kuramoto_hf.analysis.entity_plots import find_entity_edges
from kuramoto_hf.analysis.entity_tracing import TracedEntitySystem
from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.modeling.entity_graph import LAG_SCALE
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.ops import graph
from kuramoto_hf.ops.entities import normalize_amplitudes
from kuramoto_hf.ops.solver import Schedule
from tests.kuramoto.modeling.coupled import (
    assert_outputs_close,
    build_coupled_model,
    compute_output,
    randomize_entity_block,
    sample_token_ids,
)
from tests.kuramoto.modeling.test_coupling import measure_tensor_sizes
from tests.kuramoto.models import build_model as build_base
from tests.kuramoto.models import take_snapshot

NAMES, WORDS = "ABCDEFGHIJKLMNOP", ["root", "plus", "minus", "."]
VOCABULARY = [*NAMES, *WORDS]
LAG = 0.1


def build_block(width=8, **settings):
    torch.manual_seed(0)
    block = EntityBlock(width, width, couple_tokens=True, coupling="entity", H=4, **{"steps": 3} | settings)
    return randomize_entity_block(block).double().eval()


@torch.no_grad()
def build_arithmetic_block():
    """Set the weights by hand, for one-hot embeddings: "root" drives its sentence, and "plus" and "minus" are lags."""
    size = len(VOCABULARY)
    block = EntityBlock(size, size, couple_tokens=True, coupling="entity", H=4).double().eval()
    builder, (root, plus, minus, period) = block.graph, range(len(NAMES), size)
    for weight in builder.parameters():
        weight.zero_()
    builder.lexicon.directions[0, : len(NAMES)] = builder.lexicon.directions[1:3, period] = 20
    builder.lexicon.bias.fill_(-30)
    builder.lexicon.prior_bias.fill_(-8)
    unit = 1 / (3.2 * builder.words.gain)  # A normalized one-hot embedding has the value 3.2.
    builder.words.weight[:size] = builder.keys.weight[:size] = torch.eye(size) * unit
    builder.gates.bias[:2] = -20
    builder.gates.weight[1, root] = 40
    builder.content.weight[0, root] = 1
    builder.frequencies.weight[:, plus], builder.frequencies.weight[:, minus] = LAG, -LAG
    return block


def read_phases(text, steps, is_causal=False):
    """Return the phase at each token in units of the lag of "plus", or None where no drive has arrived."""
    block, ids = build_arithmetic_block(), torch.tensor([[VOCABULARY.index(word) for word in text.split()]])
    embeddings, states = torch.eye(len(VOCABULARY)).double()[ids], []
    block.readout.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    block(embeddings, steps, is_causal=is_causal, embeddings=embeddings)
    real, imaginary = states[0].unflatten(-1, (2, 2, -1))[:, :, 1, 0].T.tolist()
    unit = -LAG * block.graph.frequencies.gain * LAG_SCALE
    return [
        round(math.atan2(y, x) / unit, 2) if math.hypot(x, y) > 0.5 else None
        for x, y in zip(real, imaginary, strict=True)
    ]


@given(signs=st.lists(st.tuples(st.sampled_from([1, -1]), st.booleans()), min_size=1, max_size=10), rng=st.randoms())
def test_lags_add_up_along_a_shuffled_chain_written_in_either_direction(signs, rng):
    facts = ["A root ."]
    for index, (sign, is_reversed) in enumerate(signs):
        left, right = NAMES[index : index + 2][:: -1 if is_reversed else 1]
        facts.append(f"{left} {'plus' if (sign > 0) != is_reversed else 'minus'} {right} .")
    rng.shuffle(facts)
    assert read_phases(" ".join([*facts, NAMES[len(signs)]]), 32)[-1] == sum(sign for sign, _ in signs)


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_step_crosses_one_sentence(is_causal):
    text = "A root . A plus B . C minus B . C plus D . D"
    assert [read_phases(text, steps, is_causal)[-1] for steps in (2, 3, 300)] == [None, 3, 3]


def test_signal_is_read_when_it_arrives_however_much_the_chain_has_weakened_it():
    facts = [f"{left} plus {right} ." for left, right in pairwise(NAMES)]
    text = " ".join(["A root .", *facts, NAMES[-1]])
    assert [read_phases(text, steps)[-1] for steps in (len(facts) - 1, len(facts))] == [None, len(facts)]


@given(exponent=st.integers(-26, 30), angle=st.floats(-3, 3))
def test_normalization_keeps_the_phase_at_any_amplitude_in_float32(exponent, angle):
    expected = torch.tensor([math.cos(angle), 0.0, math.sin(angle), 0.0])
    torch.testing.assert_close(normalize_amplitudes(expected * 10.0**exponent), expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_names_that_share_a_token_stay_apart(is_causal):
    text = "A B root . A B plus A C . D B plus E . "
    phases = [read_phases(text + name, 50, is_causal)[-1] for name in ("A C", "D B", "E")]
    assert phases == [1, None, None]


def test_plotted_edges_join_mentions_and_the_names_of_a_sentence():
    block, ids = (
        build_arithmetic_block(),
        [VOCABULARY.index(word) for word in ["A", "plus", "B", ".", "C", "plus", "B"]],
    )
    embeddings = torch.eye(len(VOCABULARY)).double()[None, ids]
    mask = AttentionMask.from_attention_mask(None, False, embeddings)
    coupling = TracedEntitySystem(block, embeddings, mask, Schedule(1)).compute_weights()[0]
    matches, sentences = (weights.triu().nonzero().tolist() for weights in find_entity_edges(coupling))
    assert (matches, sentences) == ([[2, 6]], [[0, 2], [4, 6]])


def test_entity_with_more_mentions_than_matches_stays_connected():
    assert read_phases("A root . " + "A plus B . " * 100 + "B", 64)[-1] == 1


@given(
    length=st.integers(1, 90),
    is_causal=st.booleans(),
    is_training=st.booleans(),
    padding=st.integers(0, 3),
    seed=st.integers(0, 100),
)
def test_indexed_graph_has_the_dense_output_and_gradients(length, is_causal, is_training, padding, seed):
    block, rng = build_block().train(is_training), random.Random(seed)
    embeddings = torch.randn(rng.choice([2, 12]), 8).double()[None, [rng.randrange(2) for _ in range(length)]]
    embeddings = torch.where(torch.rand(1, length, 1) < 0.5, embeddings, torch.randn(1, length, 8))
    h, mask = torch.randn(1, length, 8).double(), (torch.arange(length) >= padding)[None]

    def compute_output_and_gradients(max_dense_keys):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graph, "MAX_DENSE_KEYS", max_dense_keys)
            patch.setattr(graph, "MATCH_CHUNK_SIZE", 16)
            torch.manual_seed(seed)
            output = block(h, attention_mask=mask, is_causal=is_causal, embeddings=embeddings)[mask]
            return output, torch.autograd.grad(output.square().sum(), list(block.parameters()))

    torch.testing.assert_close(
        compute_output_and_gradients(0), compute_output_and_gradients(1000), atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_training_on_4096_tokens_takes_linear_memory(is_causal):
    def measure_sizes(length):
        block, h = build_block(steps=1).float().train(), torch.randn(1, length, 8)
        return measure_tensor_sizes(block, h, is_causal=is_causal, embeddings=h)

    assert (measure_sizes(4096) <= 4.1 * measure_sizes(1024)).all()


def test_saved_activations_do_not_grow_with_steps():
    def count_saved_elements(steps):
        sizes, h = [], torch.randn(1, 20, 8).double()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            build_block()(h, steps, embeddings=h)
        return sum(sizes)

    assert count_saved_elements(20) == count_saved_elements(200) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_causal", [False, True])
def test_fully_padded_sequence_has_finite_gradients_in_half_precision(dtype, is_causal):
    block, h = build_block().float().train(), torch.randn(2, 3, 8).to(dtype)
    with torch.autocast("cpu", dtype):
        output = block(h, attention_mask=torch.tensor([[0, 0, 0], [0, 1, 1]]), is_causal=is_causal, embeddings=h)
    assert all(each.isfinite().all() for each in torch.autograd.grad(output.sum(), list(block.parameters())))


@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "modernbert"])
def test_edges_are_within_the_attention_of_the_layer(family):
    mask = torch.tensor([[0] * 2 + [1] * 10, [1] * 12])
    inputs = {"input_ids": sample_token_ids(2, 12), "attention_mask": mask}
    attends = build_coupled_model(family, attention="eager")(**inputs, output_attentions=True).attentions[1].sum(1) > 0
    matches, sentences, readout = trace(build_coupled_model(family, coupling="entity"), inputs)[1].coupling.unbind(1)
    # In a decoder, the sentence of a mention is read by later tokens, and not by the mention itself.
    for weights in (matches, readout, sentences) if "bert" in family else (matches, readout):
        assert weights[attends].any()
        assert not weights[mask.bool()][~attends[mask.bool()]].any()


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_steps_change_the_output_and_tolerance_stops_them(family):
    model, ids = build_coupled_model(family, None, coupling="entity"), sample_token_ids(2, 12)
    inputs = {"decoder_input_ids": ids[:, :3]} if family == "t5" else {}
    outputs = []
    for steps, tolerance in (1, 0), (2000, 0), (2000, 1e-8):
        with settle_steps(model, steps, tolerance=tolerance):
            outputs.append(compute_output(model, ids, **inputs))
    assert not torch.allclose(outputs[0], outputs[1], atol=1e-3)
    assert_outputs_close(outputs[2], outputs[1])
    with settle_steps(model, 2000, tolerance=1e-3):
        assert 1 < len(trace(model, {"input_ids": ids, **inputs})[0].states) < 2000


def test_embeddings_may_be_passed_instead_of_ids_and_to_the_backbone():
    model, ids = build_coupled_model(coupling="entity"), sample_token_ids(2, 9)
    base, expected = model.get_base_model(), compute_output(model, ids)
    assert_outputs_close(model(inputs_embeds=base.get_input_embeddings()(ids)).logits, expected)
    assert_outputs_close(base.lm_head(base.model(ids)[0]), expected)


def test_default_is_one_entity_block_after_the_last_layer_with_full_attention():
    def list_blocks(family, layers=None):
        blocks = iter_blocks(build_coupled_model(family, layers, coupling=None))
        return [(path, block.coupling) for path, _, block in blocks]

    assert list_blocks("llama") == [("model.layers.2", "entity")]
    assert list_blocks("t5") == [("encoder.block.2", "entity")]
    assert list_blocks("llama", "1:") == [("model.layers.1", None), ("model.layers.2", "entity")]


def test_default_is_attention_coupling_if_the_model_discards_extra_keywords():
    config = AutoConfig.for_model("falcon", vocab_size=32, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    with pytest.raises(ValueError, match='set coupling="attention"'):
        inject_kuramoto(AutoModel.from_config(config), couple_tokens=True, coupling="entity")
    model = inject_kuramoto(AutoModel.from_config(config), couple_tokens=True)
    assert [(path, block.coupling) for path, _, block in iter_blocks(model)] == [("h.0", "attention")]
    assert model(torch.tensor([[1, 2, 3]])).last_hidden_state.isfinite().all()


def test_new_block_is_the_identity_and_unload_restores_the_base():
    base, ids = build_base(), sample_token_ids(2, 9)
    before, expected = take_snapshot(base), compute_output(base, ids)
    model = inject_kuramoto(base, couple_tokens=True)
    assert torch.equal(compute_output(model, ids), expected)
    assert take_snapshot(model.unload()) == before


@pytest.mark.parametrize("is_training", [False, True])
def test_new_coupling_gets_gradients_from_a_loss_that_the_caller_computes(is_training):
    model, ids = inject_kuramoto(build_base(), couple_tokens=True).train(is_training), sample_token_ids(2, 9)
    [(_, _, block)] = iter_blocks(model)
    optimizer = torch.optim.Adam(block.parameters())
    for _ in range(2):
        model(ids).logits.square().sum().backward()
        optimizer.step()
    assert block.graph.gates.weight.grad[:5].abs().amax(1).all()
    assert torch.equal(model(ids).logits, compute_output(model, ids))


def test_entity_coupling_without_token_embeddings_raises():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    base = AutoModel.from_config(AutoConfig.for_model("vit", image_size=8, patch_size=4, **sizes))
    with pytest.raises(ValueError, match="embeds input_ids"):
        inject_kuramoto(base, couple_tokens=True, coupling="entity")
    with pytest.raises(ValueError, match="requires inject_kuramoto"):
        KuramotoBlock(8, couple_tokens=True, coupling="entity")
    with pytest.raises(ValueError, match="requires the input embedding"):
        build_block()(torch.randn(1, 3, 8).double())
