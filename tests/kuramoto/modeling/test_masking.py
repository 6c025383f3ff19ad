import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel
from transformers.masking_utils import flash_attention_mask

from kuramoto_hf import inject_kuramoto, settle_steps, trace
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.modeling.masking import AttentionMask
from tests.kuramoto.modeling.coupled import assert_outputs_close, build_coupled_model, compute_output, sample_token_ids
from tests.kuramoto.models import take_snapshot

DECODERS = ["llama", "gpt2", "gpt_neox", "mistral", "gemma3_text"]
IMPLEMENTATIONS = pytest.mark.parametrize("attention", ["sdpa", "eager"])
SCHEDULES = pytest.mark.parametrize(
    "schedule", [{}, {"tolerance": 0.3, "starts": 3}], ids=["default", "tolerance_and_starts"]
)


@pytest.mark.parametrize("family", [*DECODERS, "bert", "modernbert"])
@IMPLEMENTATIONS
@pytest.mark.parametrize("padding", [0, 2])
def test_tokens_couple_exactly_where_the_layer_attends(family, attention, padding):
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[0, :padding] = 0
    inputs = {"input_ids": sample_token_ids(2, 9), "attention_mask": mask}
    attends = build_coupled_model(family, attention="eager")(**inputs, output_attentions=True).attentions
    for layer, each in enumerate(trace(build_coupled_model(family, attention=attention), inputs)):
        assert torch.equal((each.coupling > 0).any(1)[mask.bool()], (attends[layer] > 0).any(1)[mask.bool()])


@pytest.mark.parametrize("family", DECODERS)
@SCHEDULES
def test_later_tokens_do_not_affect_earlier_ones_in_a_decoder(build_model, family, schedule):
    model, ids = build_model(family), sample_token_ids(2, 9)
    with settle_steps(model, 6, **schedule):
        assert_outputs_close(compute_output(model, ids)[:, :5], compute_output(model, ids[:, :5]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "bert"])
@IMPLEMENTATIONS
@SCHEDULES
def test_padding_on_either_side_has_no_effect(build_model, family, attention, schedule):
    model, ids = build_model(family, attention=attention), sample_token_ids(2, 9)
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 6 + [0] * 3])
    with settle_steps(model, 6, **schedule):
        padded = compute_output(model, ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0))
        assert_outputs_close(padded[mask.bool()], compute_output(model, ids[mask.bool()].view(2, 6)).flatten(0, 1))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
@SCHEDULES
def test_packed_sequences_are_independent(build_model, family, schedule):
    model, ids = build_model(family), sample_token_ids(2, 5)
    with settle_steps(model, 6, **schedule):
        packed = compute_output(model, ids.view(1, 10), position_ids=torch.arange(5).repeat(1, 2), use_cache=False)
        assert_outputs_close(packed.view(2, 5, -1), compute_output(model, ids))


def attend_to_self(module, query, key, value, attention_mask, **unused):
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2), None


@pytest.mark.parametrize(
    ("inputs", "first_seen"),
    [
        ({}, [0, 0, 0, 0, 1, 2]),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])}, [None, None, 2, 2, 2, 2]),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}, [0, 0, 0, 3, 3, 3]),
        ({"cu_seq_lens_q": torch.tensor([0, 6, 10, 12])}, [0, 0, 0, 0, 4, 4]),
    ],
)
def test_window_padding_and_packing_of_flash_attention_are_followed(inputs, first_seen):
    AttentionInterface.register("masked_like_the_fused_kernel", attend_to_self)
    AttentionMaskInterface.register("masked_like_the_fused_kernel", flash_attention_mask)
    model = build_coupled_model("mistral", [0], attention="masked_like_the_fused_kernel")
    [actual] = trace(model, {"input_ids": sample_token_ids(2, 6), "use_cache": False, **inputs})
    for token, first in enumerate(first_seen):
        if first is not None:
            assert (actual.coupling[1, :, token] > 0).any(0).nonzero().flatten().tolist() == [*range(first, token + 1)]


def test_image_patches_couple_bidirectionally():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    base = AutoModel.from_config(AutoConfig.for_model("vit", image_size=8, patch_size=4, **sizes))
    model = inject_kuramoto(base, couple_tokens=True, H=4)
    [actual] = trace(model, {"pixel_values": torch.randn(1, 3, 8, 8)})
    assert (actual.coupling > 0).any(1).all()


def test_default_layer_of_attention_coupling_is_the_first_with_full_attention():
    assert [path for path, *_ in iter_blocks(build_coupled_model("llama", None))] == ["model.layers.0"]
    assert [path for path, *_ in iter_blocks(build_coupled_model("gemma3_text", None))] == ["model.layers.1"]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", {"hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 10}),
        ("gpt_neo", {"hidden_size": 16, "num_layers": 2, "attention_types": [[["local"], 2]], "vocab_size": 10}),
        ("swin", {"embed_dim": 6, "depths": [2], "num_heads": [1]}),
        ("resnet", {"hidden_sizes": [8], "depths": [2], "embedding_size": 8}),
    ],
)
def test_layer_whose_mask_is_unknown_raises(family, sizes):
    base = AutoModel.from_config(AutoConfig.for_model(family, **sizes))
    before = take_snapshot(base)
    with pytest.raises(ValueError, match="cannot tell which tokens"):
        inject_kuramoto(base, couple_tokens=True)
    assert take_snapshot(base) == before


def test_attention_that_selects_its_keys_raises():
    # Its mask has the shape of a padding mask, but contains counts of tokens.
    with torch.device("meta"):
        base = AutoModel.from_config(AutoConfig.for_model("deepseek_v32", num_hidden_layers=2))
    with pytest.raises(ValueError, match="indexed_attention"):
        inject_kuramoto(base, couple_tokens=True)


@given(
    tokens=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=9),
    is_causal=st.booleans(),
    window=st.none() | st.integers(1, 4),
)
def test_range_form_is_exact_for_padding_causality_windows_and_packing(tokens, is_causal, window):
    is_token, is_boundary = torch.tensor(tokens).T[:, None]
    ids, count, h = is_boundary.cumsum(1), len(tokens), torch.zeros(1, len(tokens), 1)
    distance, reach = torch.arange(count)[:, None] - torch.arange(count), window or count
    expected = ((distance >= 0) & (distance < reach) if is_causal else distance.abs() <= reach) & (ids == ids.T)
    expected = (expected & is_token)[None]
    from_parts = AttentionMask.from_attention_mask(is_token, is_causal, h, None, window, ids)
    from_dense = AttentionMask.from_attention_mask(expected[:, None], is_causal, h)
    assert from_parts.explicit is None
    from_dense.check_ranges()
    values = torch.arange(1.0, count + 1)[None]
    for mask in (from_parts, from_dense):
        assert torch.equal(mask.to_dense(), expected)
        assert torch.equal(mask.sum_visible(values), (expected * values).sum(-1))
        assert mask.is_lag_visible(1)[0].tolist() == [False, *expected[0].diagonal(-1).tolist()]


def test_mask_with_gaps_has_no_range_form():
    gaps = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    with pytest.raises(ValueError, match="has gaps"):
        AttentionMask.from_attention_mask(gaps[None, None], True, torch.zeros(1, 3, 1)).check_ranges()


@pytest.mark.parametrize("mask", [{"full_attention": None}, torch.ones(1, 3, 3), torch.ones(1, 5), torch.ones(1, 2)])
def test_unrecognized_mask_raises(mask):
    with pytest.raises(ValueError, match="does not support an attention_mask"):
        AttentionMask.from_attention_mask(mask, True, torch.zeros(1, 3, 1))
