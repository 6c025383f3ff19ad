import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel, get_peft_model
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    ReformerConfig,
    ResNetConfig,
    SqueezeBertConfig,
    SwinConfig,
    T5Config,
)

from kuramoto_hf import (
    KuramotoBlock,
    KuramotoConfig,
    attach_state_dicts,
    inject_kuramoto,
    list_stacks,
    load_kuramoto,
    settle_steps,
)
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.tuner.target_layers import find_targets
from tests.kuramoto.modeling.reference import compute_reference_output
from tests.kuramoto.models import IDS, SMALL, build_model, build_trained_model, compute_logits, perturb, take_snapshot


def build_t5():
    return AutoModel.from_config(T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=8, num_layers=2, num_heads=2))


def build_resnet():
    return AutoModel.from_config(ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_injection_changes_no_logit_and_only_fp32_blocks_train(dtype):
    base = build_model().to(dtype)
    before = compute_logits(base)
    model = inject_kuramoto(base)
    assert isinstance(model, PeftModel)
    assert torch.equal(compute_logits(model), before)
    trainable = {p for p in model.parameters() if p.requires_grad}
    assert trainable == {p for *_, block in iter_blocks(model) for p in block.parameters()}
    assert {p.dtype for p in trainable} == {torch.float32}
    loss = perturb(model)(input_ids=IDS, labels=IDS).loss
    loss.backward()
    assert all(value.isfinite().all() for value in (loss, *(p.grad for p in trainable)))


@pytest.mark.parametrize(
    ("layers", "indices"),
    [
        *[(None, [0, 1, 2, 3]), (2, [2]), ([-1, 0], [0, 3]), (range(1, 3), [1, 2]), ("all", [0, 1, 2, 3])],
        *[(["1", "-1"], [1, 3]), ("0, 2", [0, 2]), ("1:", [1, 2, 3]), ("::2", [0, 2]), ([0, "model.layers.3"], [0, 3])],
    ],
)
def test_layers_accepts_indices_ranges_strings_and_paths(layers, indices):
    model = inject_kuramoto(build_model(), layers, **SMALL)
    assert [path for path, *_ in iter_blocks(model)] == [f"model.layers.{index}" for index in indices]


@given(st.none() | st.integers(-4, 4), st.none() | st.integers(-4, 4), st.integers(1, 3))
def test_slice_string_matches_python_slicing(start, stop, step):
    text = ":".join("" if part is None else str(part) for part in (start, stop, step))
    if expected := range(4)[start:stop:step]:
        assert list(find_targets(build_model(), text)) == [f"model.layers.{index}" for index in expected]
    else:
        with pytest.raises(ValueError, match="empty"):
            find_targets(build_model(), text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [1, 4]}, "0 to 3"),
        ({"layers": [1, -3]}, "more than once.*0 to 3"),
        ({"layers": range(10**12)}, "0 to 3"),
        ({"layers": "2:9"}, "0 to 3"),
        ({"layers": [1, "model.layer.2"]}, r"model\.layers \(4 layers"),
        ({"layers": ["model.layers"]}, "not a callable module"),
        ({"layers": []}, "empty"),
        ({"layers": [1.5]}, "takes indices"),
        ({"stack": "encoder"}, r"model\.layers"),
        ({"modules_to_save": ["lm_head", "head"]}, "'head'"),
        ({"modules_to_save": ["layers.1"]}, "contains the block"),
        ({"width": 0}, "d_model"),
        ({"adapter_name": "a.b"}, "adapter name"),
        ({"rank": 8}, "Unknown setting rank"),
    ],
)
def test_invalid_argument_raises_and_leaves_model_unchanged(arguments, message):
    base = build_model()
    before = take_snapshot(base)
    with pytest.raises(ValueError, match=message):
        inject_kuramoto(base, **arguments)
    assert take_snapshot(base) == before


def test_disable_adapter_and_unload_restore_the_base():
    base = build_model()
    before, expected = take_snapshot(base), compute_logits(base)
    model = build_trained_model(base, modules_to_save=["lm_head"])
    changed = compute_logits(model)
    assert not torch.equal(changed, expected)
    with model.disable_adapter():
        assert torch.equal(compute_logits(model), expected)
    assert torch.equal(compute_logits(model), changed)
    assert model.unload() is base
    assert take_snapshot(base) == before


def test_injecting_twice_raises_and_suggests_add_adapter():
    model = build_trained_model()
    expected = compute_logits(model)
    for handle in (model, model.get_base_model()):
        with pytest.raises(ValueError, match="add_adapter"):
            inject_kuramoto(handle)
    assert torch.equal(compute_logits(model), expected)


def test_config_is_reusable_for_models_of_different_shapes():
    config = KuramotoConfig(layers=[-1], **SMALL)
    first = get_peft_model(build_model(), config)
    for reused in (config, first.peft_config["default"]):
        model = get_peft_model(build_model(hidden_size=32), copy.copy(reused))
        assert compute_logits(model).shape == (2, 6, 40)


def test_stacks_are_listed_and_the_default_one_is_reported(caplog):
    stacks = [(stack.name, stack.widths, stack.default) for stack in list_stacks(build_t5())]
    assert stacks == [("encoder.block", (16, 16), False), ("decoder.block", (16, 16), True)]
    assert list(find_targets(build_t5(), [0])) == ["decoder.block.0"]
    assert "added to decoder.block" in caplog.text
    assert list(find_targets(build_t5(), [0], stack="encoder")) == ["encoder.block.0"]


def test_stages_count_as_one_stack_of_changing_width():
    assert [(s.name, s.widths) for s in list_stacks(build_resnet())] == [("encoder.stages.*.layers", (8, 16, 16))]


def test_wrong_width_raises_in_the_first_forward_pass():
    with pytest.raises(ValueError, match=r"mlp\.up_proj returns shape \(2, 6, 24\).*width="):
        compute_logits(inject_kuramoto(build_model(), ["model.layers.0.mlp.up_proj"], width=16))
    assert compute_logits(inject_kuramoto(build_model(), ["model.layers.0.mlp.up_proj"])).shape == (2, 6, 40)


def test_unused_block_raises_in_the_first_forward_pass():
    config = SqueezeBertConfig(vocab_size=40, hidden_size=16, embedding_size=16, num_attention_heads=2)
    model = inject_kuramoto(AutoModel.from_config(config), [0], **SMALL)
    with pytest.raises(ValueError, match=r"encoder\.layers\.0 did not run"):
        model(IDS)


def test_blocks_run_without_grad_raise_even_if_a_head_trains():
    sizes = {"vocab_size": 40, "hidden_size": 16, "attn_layers": ["local"] * 2, "axial_pos_embds": False}
    base = AutoModelForSequenceClassification.from_config(ReformerConfig(local_attn_chunk_length=6, **sizes))
    model = inject_kuramoto(base, [0], modules_to_save=["classifier"], **SMALL)
    with pytest.raises(ValueError, match=r"runs reformer\.encoder\.layers\.0 without gradients"):
        model.train()(input_ids=IDS)


def test_block_without_gradient_raises_in_the_second_step():
    def run_two_steps(layers):
        model = inject_kuramoto(build_model(), layers, **SMALL).train()
        for _ in range(2):
            model(input_ids=IDS, output_hidden_states=True).hidden_states[2].sum().backward()

    run_two_steps([0, 1])
    with pytest.raises(ValueError, match=r"does not depend on the output of model\.layers\.2,"):
        run_two_steps([0, 2])


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def test_first_step_checks_remove_themselves_after_passing(tmp_path):
    model = inject_kuramoto(build_model(), [0, 2], **SMALL).train()
    model.save_pretrained(tmp_path)
    loaded = load_kuramoto(tmp_path, build_model(), is_trainable=True)
    assert count_hooks(model) == count_hooks(loaded) + 3  # One for each block, and one for the model.
    for _ in range(2):
        for entry in (model, loaded):
            entry(input_ids=IDS, labels=IDS).loss.backward()
    assert count_hooks(model) == count_hooks(loaded)


def test_a_plain_sequential_layer_runs_its_block_once():
    base = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2)))
    x = torch.randn(3, 6)
    hidden = base(x)
    model = build_trained_model(base, [1])
    [(_, _, block)] = iter_blocks(model)
    torch.testing.assert_close(model(x), compute_reference_output(block, hidden))


def test_training_keeps_base_weights_and_running_statistics():
    base = build_resnet()
    before = copy.deepcopy(base.state_dict())
    model = build_trained_model(base, "all").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    start = take_snapshot(model)
    for _ in range(2):
        model(torch.randn(2, 3, 32, 32)).pooler_output.square().sum().backward()
        optimizer.step()
    assert take_snapshot(model) != start
    assert all(torch.equal(base.state_dict()[key], value) for key, value in before.items())


def test_init_weights_keeps_output_projections_at_zero():
    model = inject_kuramoto(build_model())
    base = model.get_base_model()
    base.init_weights()
    base.apply(base._init_weights)
    assert not any(block.out.weight.any() for *_, block in iter_blocks(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_agree_with_checkpointing_even_if_the_steps_change_before_backward(reentrant):
    def compute_gradients(checkpointing):
        model = build_trained_model(dynamics="original").train()
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        with settle_steps(model, 7):
            loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
        loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False))


def test_settle_steps_requires_blocks_and_a_positive_count():
    with pytest.raises(ValueError, match="no Kuramoto blocks"), settle_steps(build_model(), 8):
        pass
    with pytest.raises(ValueError, match="steps must"), settle_steps(build_trained_model(), 0):
        pass


def test_state_dicts_of_standalone_blocks_can_be_attached(tmp_path):
    blocks = {
        i: perturb(KuramotoBlock(16, H=6, N=2, groups=3, frustrated=True, dynamics="original"), i) for i in (0, -1)
    }
    reference_model = build_model()
    for index, block in blocks.items():
        reference_model.model.layers[index].register_forward_hook(
            lambda _, __, h, block=block: compute_reference_output(block, h)
        )
    torch.save(blocks[0].state_dict(), tmp_path / "first.pt")
    model = attach_state_dicts(build_model(), {-1: blocks[-1].state_dict(), 0: tmp_path / "first.pt"})
    torch.testing.assert_close(compute_logits(model), compute_logits(reference_model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"dynamics": "free", "gain": 3.0}, {"steps": 7, "dt": 0.2}])
def test_a_state_dict_runs_with_the_settings_of_its_block(settings, tmp_path):
    block, reference_model = perturb(KuramotoBlock(16, H=4, groups=2, **settings)).eval(), build_model()
    reference_model.model.layers[1].register_forward_hook(lambda _, __, h: block(h))
    torch.save(block.state_dict(), tmp_path / "block.pt")
    assert torch.equal(
        compute_logits(attach_state_dicts(build_model(), {1: tmp_path / "block.pt"})), compute_logits(reference_model)
    )


def test_unrecorded_state_dict_settings_are_required():
    def build_plain_state_dicts(dynamics):
        return {1: dict(KuramotoBlock(16, H=4, dynamics=dynamics).state_dict())}

    with pytest.raises(ValueError, match=r"does not record dynamics, dt\..*dynamics='original'"):
        attach_state_dicts(build_model(), build_plain_state_dicts("stable"), steps=6)
    model = attach_state_dicts(build_model(), build_plain_state_dicts("stable"), dynamics="stable", steps=6, dt=0.25)
    assert [(block.dynamics, block.steps, block.dt) for *_, block in iter_blocks(model)] == [("stable", 6, 0.25)]
    with pytest.raises(ValueError, match="does not record steps, dt, gain"):
        attach_state_dicts(build_model(), build_plain_state_dicts("free"))
    with pytest.raises(ValueError, match="differ in steps"):
        attach_state_dicts(build_model(), {n: KuramotoBlock(16, H=4, steps=n).state_dict() for n in (1, 2)})


def test_state_dict_of_another_width_is_rejected():
    base = build_model()
    before = take_snapshot(base)
    with pytest.raises(ValueError, match=r"cond\.weight has shape"):
        attach_state_dicts(base, {0: KuramotoBlock(8, H=4).state_dict()})
    assert take_snapshot(base) == before


def test_injection_into_a_meta_model_allocates_nothing():
    with torch.device("meta"):
        base = AutoModel.from_config(SwinConfig())
    assert all(weight.is_meta for weight in inject_kuramoto(base).parameters())
