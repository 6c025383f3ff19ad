import pytest
import torch
from torch.nn import functional as F

from linsys_hf import LoopedTransformer, LoopedTransformerConfig
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling import looped
from linsys_hf.modeling.checkpoints import PUBLISHED_SIZES
from tests.linsys.reference import ReferenceModel
from tests.linsys.support import DATA, assert_logits_match_authors, build_batch, build_tiny_model, needs_cuda


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_logits_match_the_authors(device):
    assert_logits_match_authors(
        LoopedTransformer.from_checkpoint(DATA / "model.pt", **PUBLISHED_SIZES).to(device), loops=(1, 4, 16)
    )


@pytest.mark.parametrize("fields", [{}, {"modulus": 31, "num_unknowns": 3, "intermediate_size": 24, "step_size": 0.5}])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_outputs_and_truncated_gradients_match_the_reference(fields, checkpointed):
    model = build_tiny_model(**fields).double().train()
    if checkpointed:
        model.activation_checkpointing_enable()
    reference = ReferenceModel(model)
    input_ids, x, initial_state = build_batch(model)
    output = model(input_ids, loops=5, initial_state=initial_state, labels=x)
    expected = reference.compute_slot_logits(input_ids, initial_state[:, -x.shape[1] :], 5)
    torch.testing.assert_close(output.logits[:, -x.shape[1] :], expected)
    output.loss.backward()
    F.cross_entropy(expected.flatten(0, 1), x.flatten()).backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.grad, reference.weights[name].grad)


def test_new_model_has_the_published_size_and_initialization():
    torch.manual_seed(0)
    model = LoopedTransformer(LoopedTransformerConfig())
    assert model.num_parameters() == 404_736
    assert model.lm_head.weight is model.wte.weight
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            std = 0.02 / 32**0.5 if "c_proj" in name or "mlp.2" in name else 0.02
            assert weight.std().item() == pytest.approx(std, rel=0.03), name
        else:
            assert (weight == (0 if "bias" in name else 0.02 if "loop_ln" in name else 1)).all(), name


def test_default_initial_state_is_seeded_noise_on_the_slots():
    model = build_tiny_model()
    input_ids, _, _ = build_batch(model, 64)
    first, again, other = (
        model(input_ids, generator=torch.Generator().manual_seed(seed), output_hidden_states=True) for seed in (1, 1, 2)
    )
    assert not first.hidden_states[0][:, :-2].any()
    assert first.hidden_states[0][:, -2:].std().item() == pytest.approx(0.1, rel=0.05)
    assert torch.equal(first.logits, again.logits)
    assert not torch.equal(first.logits, other.logits)


def test_hidden_states_can_be_used_as_initial_states():
    model = build_tiny_model()
    input_ids, _, initial_state = build_batch(model)
    output = model(input_ids, loops=5, initial_state=initial_state, output_hidden_states=True)
    assert len(output.hidden_states) == 6
    assert torch.equal(model(input_ids, loops=3, initial_state=output.hidden_states[2]).logits, output.logits)


def test_labels_may_be_answers_or_per_token():
    model = build_tiny_model()
    input_ids, x, initial_state = build_batch(model)
    by_token = F.pad(x, (input_ids.shape[1] - 2, 0), value=-100)
    torch.testing.assert_close(*(model(input_ids, initial_state=initial_state, labels=y).loss for y in (x, by_token)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_every_weight_gets_a_gradient_under_autocast_with_truncation(device):
    model = build_tiny_model().to(device)
    input_ids, x, initial_state = (tensor.to(device) for tensor in build_batch(model))
    with torch.autocast(device, torch.bfloat16):
        model(input_ids, loops=5, initial_state=initial_state, labels=x).loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_model_first_used_in_inference_mode_can_be_trained():
    model = build_tiny_model()
    input_ids, x, _ = build_batch(model)
    looped._get_rotary_table.cache_clear()
    with torch.inference_mode():
        model(input_ids)
    model(input_ids, labels=x).loss.backward()
    assert model.block.attn.c_attn.weight.grad.any()


@pytest.mark.parametrize("gap", [0, 5, 13], ids=["left", "inside", "right"])
def test_padded_batch_matches_single_inputs(gap):
    model = build_tiny_model()
    short, long = build_batch(model, 1)[0][0], build_batch(build_tiny_model(num_unknowns=3), 1)[0][0]
    padded = torch.cat([short[:gap], torch.full((9,), model.config.padding_id), short[gap:]])
    input_ids = torch.stack([padded, long])
    mask = input_ids != model.config.padding_id
    initial_state = model.sample_initial_state(input_ids)
    batched = model(input_ids, attention_mask=mask.long(), initial_state=initial_state).logits
    for row, is_token in enumerate(mask):
        single = model(input_ids[None, row, is_token], initial_state=initial_state[None, row, is_token]).logits
        torch.testing.assert_close(batched[row, is_token], single[0])
    assert torch.equal(model(input_ids, initial_state=initial_state).logits, batched)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(3, 1, 13, 13).tril()}, "no other mask"),
        ({"attention_mask": torch.zeros(3, 13)}, "no other mask"),
        ({"attention_mask": torch.full((3, 13), 2)}, "no other mask"),
        ({"loops": 0}, "at least 1"),
        ({"initial_state": torch.zeros(3, 2, 16)}, r"must be \(3, 13, 16\)"),
        ({"labels": torch.zeros(2, 3, dtype=torch.int64)}, "each answer slot"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    model = build_tiny_model()
    with pytest.raises(UserError, match=message):
        model(build_batch(model)[0], **arguments)


@pytest.mark.parametrize(
    "fields", [{"modulus": 6}, {"num_attention_heads": 3}, {"num_loops": 0}, {"vocab_size": 7}, {"init_std": -1.0}]
)
def test_invalid_config_names_its_field(fields):
    with pytest.raises(UserError, match=next(iter(fields))):
        LoopedTransformerConfig(**fields)


def test_model_compiles_as_one_graph_and_ignores_padding():
    model = build_tiny_model()
    input_ids, _, initial_state = build_batch(model)
    input_ids[0, 2] = model.config.padding_id
    with torch.no_grad():
        traced = torch.compile(model, backend="eager", fullgraph=True)(input_ids, initial_state=initial_state)
        torch.testing.assert_close(traced.logits, model(input_ids, initial_state=initial_state).logits)
