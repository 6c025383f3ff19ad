import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GenerationConfig,
    MixtralConfig,
)

from kuramoto_hf import inject_kuramoto, load_kuramoto
from tests.kuramoto.models import IDS, build_model, build_trained_model, compute_logits, perturb, take_snapshot

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
BLOCK = "base_model.model.model.layers.1.kuramoto.blocks"


@pytest.fixture
def saved(base_directory, tmp_path):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory))
    model.save_pretrained(tmp_path / "blocks")
    return model, tmp_path / "blocks"


def edit_config(directory, **changes):
    (directory / CONFIG).write_text(json.dumps({**json.loads((directory / CONFIG).read_text()), **changes}))


def edit_weights(directory, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, directory / WEIGHTS)


LOADERS = {
    "load_kuramoto": lambda base, directory: load_kuramoto(directory, base=base),
    "PeftModel": PeftModel.from_pretrained,
    "base.load_adapter": lambda base, directory: (base.load_adapter(str(directory)), base)[1],
}


def test_new_process_reproduces_logits_exactly(saved, run_python):
    model, directory = saved
    printed = run_python(f"""
        import torch
        from kuramoto_hf import load_kuramoto
        with torch.no_grad():
            print(load_kuramoto({str(directory)!r})(torch.tensor({IDS.tolist()})).logits.tolist())
    """)
    assert json.loads(printed) == compute_logits(model).tolist()


@pytest.mark.parametrize(
    "load", [*LOADERS.values(), lambda _, directory: AutoModelForCausalLM.from_pretrained(directory)]
)
def test_loaded_blocks_are_active_in_forward_and_generate(saved, load):
    model, directory = saved
    loaded = load(build_model(), directory)
    assert torch.equal(compute_logits(loaded), compute_logits(model))
    expected, actual, baseline = (m.generate(input_ids=IDS, max_new_tokens=8) for m in (model, loaded, build_model()))
    assert actual.tolist() == expected.tolist() != baseline.tolist()


CORRUPTIONS = {
    "J is missing": lambda f: edit_weights(f, lambda t: t.pop(f"{BLOCK}.J")),
    "Jq is unexpected": lambda f: edit_weights(f, lambda t: t.update({f"{BLOCK}.Jq": torch.zeros(4, 4)})),
    "stray is unexpected": lambda f: edit_weights(f, lambda t: t.update(stray=torch.zeros(1))),
    "M has shape": lambda f: edit_weights(f, lambda t: t.update({f"{BLOCK}.M": torch.zeros(1, 4)})),
    "truncated": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
    "format_version 4": lambda f: edit_config(f, format_version=4),
    "no value for gain": lambda f: edit_config(f, gain=None),
    "unknown settings": lambda f: edit_config(f, from_the_future=1),
    "from different saves": lambda f: edit_weights(f, lambda t: t[f"{BLOCK}.J"].mul_(2)),
    "H must be": lambda f: edit_config(f, H=10**12),
    "has shape": lambda f: edit_config(f, H=8000),
    "incomplete": lambda f: edit_config(f, targets=None),
    "lm_head.weight is missing": lambda f: edit_config(f, modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("message", CORRUPTIONS)
def test_corrupt_checkpoint_raises_and_leaves_model_unchanged(saved, loader, message):
    CORRUPTIONS[message](saved[1])
    base = build_model()
    before = take_snapshot(base)
    with pytest.raises(ValueError, match=message):
        LOADERS[loader](base, saved[1])
    assert take_snapshot(base) == before


def test_failed_load_adapter_leaves_trained_model_unchanged(saved):
    model, directory = saved
    before = take_snapshot(perturb(model, seed=5))
    edit_config(directory, steps=9)
    with pytest.raises(ValueError, match="steps=9, not"):
        model.load_adapter(directory, "default")
    CORRUPTIONS["stray is unexpected"](directory)
    with pytest.raises(ValueError, match="stray"):
        model.load_adapter(directory, "second")
    assert take_snapshot(model) == before
    assert list(model.peft_config) == ["default"]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build_model(seed=1), "differs"),
        (lambda: perturb(build_model(), size=0.001), "differs"),
        (lambda: build_model(num_hidden_layers=5), "is extra"),
        (lambda: build_model(num_hidden_layers=2), "lacks"),
        (lambda: build_model(auto_class=AutoModelForSequenceClassification), "trained in a LlamaForCausalLM"),
    ],
)
def test_different_base_or_head_is_rejected(saved, loader, other, message):
    with pytest.raises(ValueError, match=message):
        LOADERS[loader](other(), saved[1])


def test_check_base_false_and_other_dtypes_are_accepted(saved):
    model, directory = saved
    assert not torch.equal(
        compute_logits(load_kuramoto(directory, build_model(seed=1), check_base=False)),
        compute_logits(build_model(seed=1)),
    )
    half = load_kuramoto(directory, dtype=torch.bfloat16)
    assert compute_logits(half).dtype == torch.bfloat16
    torch.testing.assert_close(compute_logits(half).float(), compute_logits(model), atol=0.02, rtol=0)


def test_every_wrapper_saves_identical_weights(saved, tmp_path):
    model, directory = saved
    compiled = torch.compile(model, backend="eager")
    gathered = {f"module.{key}": value for key, value in compiled.state_dict().items()}
    saves = {
        "original": model.get_base_model().save_pretrained,
        "copy": copy.deepcopy(model).get_base_model().save_pretrained,
        "compiled": compiled.save_pretrained,
        "wrapped": lambda target: model.save_pretrained(target, state_dict=gathered),
        "auto": AutoModelForCausalLM.from_pretrained(directory).save_pretrained,
    }
    for name, save in saves.items():
        save(tmp_path / name)
        assert (tmp_path / name / WEIGHTS).read_bytes() == (directory / WEIGHTS).read_bytes()
        assert torch.equal(compute_logits(load_kuramoto(tmp_path / name)), compute_logits(model))


def test_saving_a_submodel_or_parent_of_the_injected_model_raises(tmp_path):
    outer = build_model()
    build_trained_model(outer.model)
    for model in (outer, build_trained_model().get_base_model().model):
        with pytest.raises(ValueError, match="injected or loaded into"):
            model.save_pretrained(tmp_path)


def test_failed_save_keeps_previous_files(saved, monkeypatch):
    model, directory = saved
    before = {file.name: file.read_bytes() for file in directory.iterdir()}

    def raise_no_space(*args):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr("kuramoto_hf.storage.saving.write_loader_files", raise_no_space)
        with pytest.raises(OSError, match="no space"):
            perturb(model).save_pretrained(directory)
    with pytest.raises(ValueError, match="not finite"):
        perturb(model, size=float("nan")).save_pretrained(directory)
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == before


def test_saving_over_a_full_model_raises(saved, base_directory):
    with pytest.raises(ValueError, match="contains a full model"):
        saved[0].save_pretrained(base_directory)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("auto_class", [AutoModelForSequenceClassification, AutoModelForMaskedLM])
def test_every_new_weight_and_the_label_names_are_saved(tmp_path, auto_class, copied):
    headless = build_model("bert", AutoModel)
    headless.pooler = None
    headless.save_pretrained(tmp_path / "base")
    labels = {0: "no", 1: "maybe", 2: "yes"}
    base = auto_class.from_pretrained(tmp_path / "base", id2label=labels)
    model = build_trained_model(copy.deepcopy(base) if copied else base)
    heads = [key for key, p in model.named_parameters() if p.requires_grad and "kuramoto" not in key]
    assert len(heads) == 4
    model.save_pretrained(tmp_path / "blocks")
    passed_base = auto_class.from_pretrained(tmp_path / "base", num_labels=3)
    for loaded in (load_kuramoto(tmp_path / "blocks", b) for b in (None, passed_base)):
        assert torch.equal(compute_logits(loaded), compute_logits(model))
        assert loaded.config.id2label == labels
    assert torch.equal(compute_logits(auto_class.from_pretrained(tmp_path / "blocks")), compute_logits(model))


def test_resized_head_is_saved(tmp_path):
    auto_class = AutoModelForSequenceClassification
    build_model("bert", auto_class, num_labels=2).save_pretrained(tmp_path / "base")
    model = build_trained_model(
        auto_class.from_pretrained(tmp_path / "base", num_labels=5, ignore_mismatched_sizes=True)
    )
    model.save_pretrained(tmp_path / "blocks")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "blocks")), compute_logits(model))
    with pytest.raises(ValueError, match="same head"):
        load_kuramoto(tmp_path / "blocks", auto_class.from_pretrained(tmp_path / "base"))


@pytest.mark.parametrize("when", ["before", "after", "trained"])
def test_added_tokens_round_trip_and_tied_weights_stay_tied(tmp_path, when):
    build_model("gpt2").save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if when != "after":
        base.resize_token_embeddings(43, mean_resizing=False)
    model = build_trained_model(base, modules_to_save=["wte"] if when == "trained" else None)
    if when == "after":
        model.resize_token_embeddings(43, mean_resizing=False)
    model.save_pretrained(tmp_path / "blocks")
    ids = torch.tensor([[42, 3, 41]])
    for entry in (model, load_kuramoto(tmp_path / "blocks"), AutoModelForCausalLM.from_pretrained(tmp_path / "blocks")):
        assert torch.equal(compute_logits(entry, ids), compute_logits(model, ids))
        assert entry.get_input_embeddings().weight is entry.get_output_embeddings().weight


def test_unfrozen_base_weights_are_saved(base_directory, tmp_path):
    model = inject_kuramoto(AutoModelForCausalLM.from_pretrained(base_directory))
    model.get_base_model().model.norm.requires_grad_(True)
    perturb(model, size=1e-3).save_pretrained(tmp_path / "first")
    load_kuramoto(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "second")), compute_logits(model))


EDITS = {
    "one entry": lambda base: base.model.layers[2].mlp.up_proj.weight.data[3, 5].add_(2**-9),
    "a row": lambda base: base.model.embed_tokens.weight.data[17].zero_(),
    "a replaced parameter": lambda base: setattr(
        base.model.norm, "weight", torch.nn.Parameter(base.model.norm.weight + 1)
    ),
    "two rows swapped": lambda base: base.lm_head.weight.data[4:6].copy_(base.lm_head.weight[4:6].flip(0).detach()),
    "one of many equal norms": lambda base: base.model.norm.weight.data[1].add_(0.5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_base_weight_is_saved(base_directory, tmp_path, edit, when, dtype):
    base = AutoModelForCausalLM.from_pretrained(base_directory, dtype=dtype)
    model = build_trained_model(base) if when == "after" else None
    EDITS[edit](base)
    model = model or build_trained_model(base)
    model.save_pretrained(tmp_path / "first")
    assert len([key for key in load_file(tmp_path / "first" / WEIGHTS) if "kuramoto" not in key]) == 1
    load_kuramoto(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "second")), compute_logits(model))


@pytest.mark.parametrize("edit", EDITS)
def test_edited_base_is_rejected_also_when_offloaded(saved, edit, tmp_path):
    EDITS[edit](base := build_model())
    base.save_pretrained(tmp_path / "edited")
    offloaded = {"device_map": {"model": "disk", "lm_head": "disk"}, "offload_folder": tmp_path / "offload"}
    for entry in (base, AutoModelForCausalLM.from_pretrained(tmp_path / "edited", **offloaded)):
        with pytest.raises(ValueError, match="weight differs"):
            load_kuramoto(saved[1], entry)


def test_modules_swapped_before_injection_are_saved(base_directory, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(base_directory)
    first, second = base.model.layers[:2]
    first.mlp, second.mlp = second.mlp, first.mlp
    (model := build_trained_model(base)).save_pretrained(tmp_path / "blocks")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "blocks")), compute_logits(model))


@pytest.mark.parametrize("options", [{}, {"variant": "small"}])
def test_edit_is_detected_in_a_sharded_checkpoint(tmp_path, options):
    build_model().save_pretrained(tmp_path / "base", max_shard_size="8KB", **options)
    EDITS["a row"](base := AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))
    (model := build_trained_model(base)).save_pretrained(tmp_path / "blocks")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "blocks")), compute_logits(model))


def test_fused_expert_weights_are_not_treated_as_edited(tmp_path):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    config = MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    build_trained_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), [0]).save_pretrained(
        tmp_path / "blocks"
    )
    assert all("kuramoto" in key for key in load_file(tmp_path / "blocks" / WEIGHTS))


def test_interrupted_save_leaves_a_complete_adapter_or_fails_to_load(saved, tmp_path, monkeypatch):
    old, directory = saved
    new = build_trained_model(AutoModelForCausalLM.from_pretrained(old.name_or_path), steps=5)
    states, move = [], Path.replace

    def replace_and_copy(source, target):
        move(source, target)
        states.append(shutil.copytree(directory, tmp_path / f"state-{len(states)}"))

    monkeypatch.setattr(Path, "replace", replace_and_copy)
    perturb(new, seed=7).save_pretrained(directory)
    loaded_logits = []
    for state in states:
        with suppress(ValueError, FileNotFoundError):
            loaded_logits.append(compute_logits(load_kuramoto(state)).tolist())
    assert len(states) > len(loaded_logits) > 0
    assert all(entry in (compute_logits(old).tolist(), compute_logits(new).tolist()) for entry in loaded_logits)


def test_save_removes_stale_code_and_keeps_user_files_and_card(saved):
    model, directory = saved
    for name in ("kuramoto_replay.py", "kuramoto_torch.py", "README.md"):
        (directory / name).write_text("Mine.")
    model.save_pretrained(directory)
    assert sorted(file.name for file in directory.glob("*.py")) == ["kuramoto_remote.py", "kuramoto_torch.py"]
    assert (directory / "README.md").read_text().endswith("Mine.\n")


@pytest.mark.parametrize("load", [*LOADERS.values(), lambda _, directory: load_kuramoto(directory)])
def test_eos_tokens_are_restored_by_every_loader(saved, load):
    model, directory = saved
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(directory)
    assert load(build_model(), directory).generation_config.eos_token_id == [2, 7]
    assert GenerationConfig.from_pretrained(directory).eos_token_id == [2, 7]


def test_passed_base_keeps_sampling_settings_and_gets_problem_type(tmp_path):
    auto_class = AutoModelForSequenceClassification
    build_trained_model(build_model(auto_class=auto_class, problem_type="multi_label_classification")).save_pretrained(
        tmp_path / "labels"
    )
    assert (
        load_kuramoto(tmp_path / "labels", build_model(auto_class=auto_class)).config.problem_type
        == "multi_label_classification"
    )
    model = build_trained_model()
    model.generation_config.do_sample = True
    model.save_pretrained(tmp_path / "text")
    assert not load_kuramoto(tmp_path / "text", build_model()).generation_config.do_sample


@pytest.mark.parametrize(
    ("family", "auto_class"), [("gpt2", AutoModelForCausalLM), ("bert", AutoModelForTokenClassification)]
)
def test_auto_model_drops_the_head_and_load_kuramoto_rejects_a_headless_base(family, auto_class, tmp_path):
    build_model(family, auto_class).save_pretrained(tmp_path / "base")
    model = build_trained_model(auto_class.from_pretrained(tmp_path / "base"))
    perturb(model.get_input_embeddings().requires_grad_(True))
    model.save_pretrained(tmp_path / "blocks")
    headless = AutoModel.from_pretrained(tmp_path / "blocks")
    headless.save_pretrained(tmp_path / "again")
    for entry in (headless, load_kuramoto(tmp_path / "again")):
        assert torch.equal(entry(IDS)[0], model.get_base_model().base_model(IDS)[0])
    with pytest.raises(ValueError, match=f"not a {type(headless).__name__}"):
        load_kuramoto(tmp_path / "blocks", build_model(family, AutoModel))


def test_is_trainable_restores_requires_grad(saved):
    model, directory = saved
    assert not any(p.requires_grad for p in load_kuramoto(directory).parameters())
    again = load_kuramoto(directory, is_trainable=True)
    assert [p.requires_grad for p in again.parameters()] == [p.requires_grad for p in model.parameters()]


def test_missing_directory_or_unnamed_base_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a directory nor"):
        load_kuramoto(tmp_path / "nowhere")
    build_trained_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="base=model"):
        load_kuramoto(tmp_path)
