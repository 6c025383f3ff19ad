"""Each fast path is compared with the unbatched reference."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from kuramoto_hf import inject_kuramoto
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.runtime import frozen
from kuramoto_hf.tasks import head_loss, packing, probes
from kuramoto_hf.tasks.causal import Pairs
from linsys_hf._shared import matmul
from tests.kuramoto import tiny

lengths = st.lists(st.integers(1, 300), min_size=1, max_size=40)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The model type, its settings, whether it may be packed, and whether its head may be skipped.
MODELS = {
    "llama": ("llama", {}, True, True),
    "learned positions": ("gpt2", {}, True, True),
    "biased head": ("phi", {}, True, True),
    "sliding window": ("mistral", {"sliding_window": 3}, True, True),
    "capped logits": ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0}, True, True),
    "multiplied logits": ("cohere", {"logit_scale": 0.3}, True, True),
    "divided logits": ("granite", {"logits_scaling": 4.0}, True, True),
    "experts": ("mixtral", EXPERTS, True, True),
    "recurrent": ("mamba", {}, False, True),
    "convolution with attention": ("lfm2", {"full_attn_idxs": [0, 1], "block_multiple_of": 8}, False, True),
    "no position ids": ("bloom", {}, False, True),
}


def inject_nonzero_blocks(base):
    model = inject_kuramoto(base, [0, 1], H=8, groups=2)
    for _, _, block in iter_blocks(model):
        torch.nn.init.normal_(block.out.weight, std=0.1)
    return model.eval()


def build_task_and_batch(model):
    task = Pairs(DataArguments(), {}, model.config, tiny.build_tokenizer())
    sequences = [torch.randint(4, 260, (length,)).tolist() for length in (90, 7, 11, 30, 5, 18)]
    return task, task.collate([{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in sequences])


def compute_gradients(losses, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return losses, torch.autograd.grad(losses @ torch.linspace(1, 2, len(losses)), weights, materialize_grads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-4)
    for gradient, reference in zip(actual[1], expected[1], strict=True):
        torch.testing.assert_close(gradient, reference, rtol=0, atol=2e-3 * float(reference.abs().max()) + 1e-6)


def compute_reference(model, batch, smoothing=0.0):
    losses = []
    for ids, labels, length in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].sum(1), strict=True):
        logits = model(input_ids=ids[None, :length], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1], labels[1:length], reduction="sum", label_smoothing=smoothing))
    return compute_gradients(torch.stack(losses), model)


@pytest.mark.parametrize("name", MODELS)
def test_fast_paths_match_unbatched_losses_and_gradients(name):
    model_type, settings, packs, skips_head = MODELS[name]
    model = inject_nonzero_blocks(tiny.build_causal_lm(model_type, **settings))
    task, batch = build_task_and_batch(model)
    expected = compute_reference(model, batch)
    assert_same(compute_gradients(task.compute_losses(model, batch), model), expected)
    task.check_model(model)
    task.enable_fast_paths(model)
    assert (task.use_packing, task.head_loss is not None) == (packs, skips_head)
    assert_same(compute_gradients(task.compute_losses(model, batch), model), expected)


def test_label_smoothing_is_applied_with_fast_paths():
    model = inject_nonzero_blocks(tiny.build_causal_lm())
    task, batch = build_task_and_batch(model)
    task.enable_fast_paths(model)
    assert_same(compute_gradients(task.compute_losses(model, batch, 0.2), model), compute_reference(model, batch, 0.2))


def test_head_is_not_fused_if_trainable_or_its_transform_is_unknown():
    model = tiny.build_causal_lm()
    assert probes.find_logit_transform(model) is None
    assert probes.find_logit_transform(model.requires_grad_(False)) == head_loss.LogitTransform()
    model.register_forward_hook(lambda _, __, outputs: setattr(outputs, "logits", outputs.logits.clamp(-50, 50)))
    assert probes.find_logit_transform(model) is None


def test_router_loss_is_included_in_training_only():
    model = inject_nonzero_blocks(
        tiny.build_causal_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, **EXPERTS)
    )
    task, batch = build_task_and_batch(model)
    task.enable_fast_paths(model)
    eval_losses = task.compute_losses(model, batch)
    torch.testing.assert_close(eval_losses, compute_reference(model, batch)[0])
    model.train()
    torch.manual_seed(0)
    actual = task.compute_losses(model, batch).sum() / task.count_targets(batch).sum()
    torch.manual_seed(0)
    torch.testing.assert_close(actual, model(**batch).loss)


def test_packing_probe_detects_a_leak_in_half_precision():
    assert probes.supports_packing(tiny.build_causal_lm().bfloat16())
    assert not probes.supports_packing(
        tiny.build_causal_lm(
            *MODELS["convolution with attention"][:1], **MODELS["convolution with attention"][1]
        ).bfloat16()
    )


@pytest.mark.parametrize("onednn", [False, True])
def test_faster_kernels_match_the_reference(monkeypatch, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    model = inject_nonzero_blocks(tiny.build_causal_lm("gpt2"))
    task, batch = build_task_and_batch(model)
    expected = compute_reference(copy.deepcopy(model), batch)
    monkeypatch.setattr(matmul, "USE_ONEDNN", onednn)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    frozen.use_faster_kernels(model)
    task.enable_fast_paths(model)
    assert_same(compute_gradients(task.compute_losses(model, batch), model), expected)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_cached_autocast_weights_match_autocast(model_type):
    model, ids = inject_nonzero_blocks(tiny.build_causal_lm(model_type)), torch.arange(4, 20)[None]
    frozen.use_faster_kernels(expected := copy.deepcopy(model))
    with torch.autocast("cpu"):
        frozen.use_faster_kernels(model)
        assert frozen.get_weight(model.get_output_embeddings()).dtype == torch.bfloat16
        assert torch.equal(model(ids).logits, expected(ids).logits)
    assert torch.equal(model(ids).logits, expected(ids).logits)
    assert model.state_dict().keys() == expected.state_dict().keys()


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_disabled_dropout_makes_training_mode_deterministic(model_type):
    model, ids = tiny.build_causal_lm(model_type, attention_dropout=0.3), torch.arange(4, 20)[None]
    expected = model(ids).logits
    assert not torch.equal(model.train()(ids).logits, expected)
    frozen.disable_dropout(model)
    assert torch.equal(model(ids).logits, expected)


@given(
    tokens=st.integers(1, 9),
    vocab_size=st.integers(2, 70),
    size=st.sampled_from([0.1, 3, 100]),
    transform=st.builds(head_loss.LogitTransform, st.sampled_from([1, 0.25]), st.sampled_from([None, 5.0])),
    bias=st.booleans(),
)
def test_tiled_loss_matches_float64_cross_entropy(tokens, vocab_size, size, transform, bias):
    torch.manual_seed(vocab_size)
    head = torch.nn.Linear(8, vocab_size, bias=bias).requires_grad_(False)
    hidden, labels = (size * torch.randn(tokens, 8)).requires_grad_(), torch.randint(vocab_size, (tokens,))
    logits = transform.scale * copy.deepcopy(head).double()(hidden.double())
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = F.cross_entropy(logits, labels, reduction="none")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head_loss, "CPU_TILE_SIZE", 1)
        patch.setattr(head_loss, "MIN_TILE_WIDTH", 16)
        losses = head_loss.compute_head_loss(hidden, labels, head, transform)
    torch.testing.assert_close(losses, expected.float(), rtol=1e-4, atol=1e-4)
    actual, expected = (torch.autograd.grad(each, hidden, torch.arange(1, tokens + 1)) for each in (losses, expected))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@given(lengths=lengths, max_width=st.integers(300, 2000))
def test_packing_assigns_each_sequence_once_and_never_adds_padding(lengths, max_width):
    rows = packing.pack_sequences(lengths, max_width, 512)
    width = max(sum(lengths[index] for index in row) for row in rows)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert width <= max_width
    assert width * len(rows) <= max(lengths) * len(lengths)


@given(lengths=lengths)
def test_length_grouping_is_a_partition_no_worse_than_any_single_split(lengths):
    def compute_cost(groups):
        return sum(packing.PASS_COST + len(group) * max(group) for group in groups if group)

    groups, ordered = packing.group_by_length(lengths), sorted(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    best_cut = min(compute_cost([ordered[:index], ordered[index:]]) for index in range(len(lengths)))
    assert compute_cost([[lengths[index] for index in group] for group in groups]) <= best_cut


class Mixer(torch.nn.Module):
    """Adds an adjacent token's state. Like a new block, it is the identity until it is trained."""

    def __init__(self, shift):
        super().__init__()
        self.shift, self.out = shift, torch.nn.Parameter(torch.zeros(32, 32))

    def forward(self, h):
        return h + F.pad(h, (0, 0, self.shift, -self.shift)) @ self.out


@pytest.mark.parametrize(
    ("shift", "is_bidirectional", "packs"), [(0, False, True), (1, False, False), (-1, True, None)]
)
def test_probes_detect_the_behaviour_of_zero_initialized_blocks(shift, is_bidirectional, packs):
    model = tiny.build_causal_lm().requires_grad_(False)
    model.model.norm = torch.nn.Sequential(Mixer(shift), model.model.norm)
    assert probes.has_bidirectional_attention(model) == is_bidirectional
    assert packs in (None, probes.supports_packing(model))
    assert not model.model.norm[0].out.any()


def test_probes_run_with_tf32_enabled(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert probes.supports_packing(tiny.build_causal_lm())
