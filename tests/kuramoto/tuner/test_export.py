"""A standalone export reproduces the model, and behaves like any other transformers model."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaForCausalLM,
)

from kuramoto_hf import KuramotoBlock, KuramotoConfig, load_kuramoto, settle_steps
from kuramoto_hf.cli import export as export_command
from kuramoto_hf.hub import push_folder
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.tuner.export import export_model
from linsys_hf._shared.errors import UserError
from tests.kuramoto.models import (
    IDS,
    SMALL,
    build_model,
    build_tokenizer,
    build_trained_model,
    compute_logits,
    perturb,
    take_snapshot,
)

pytestmark = pytest.mark.usefixtures("private_modules_cache")


@pytest.fixture
def model(base_directory):
    return build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "export"


def load_export(directory, auto_class=AutoModelForCausalLM, **options):
    return auto_class.from_pretrained(directory, trust_remote_code=True, **options)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(compute_logits(actual), compute_logits(expected))


def test_export_runs_and_saves_without_this_package_peft_or_the_base(model, base_directory, tmp_path, run_python):
    auto_class, labels = AutoModelForSequenceClassification, {0: "no", 1: "maybe", 2: "yes"}
    classifier = build_trained_model(auto_class.from_pretrained(base_directory, id2label=labels), couple_tokens=True)
    model.generation_config.eos_token_id = [2, 7]
    before = take_snapshot(model)
    export_model(model, tmp_path / "causal", max_shard_size="8KB")
    export_model(classifier, tmp_path / "classifier")
    assert take_snapshot(model) == before
    assert len(list(tmp_path.glob("causal/model-*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in tmp_path.glob("causal/*")}) == 1
    shutil.rmtree(base_directory)
    code = f"""
        import pytest, torch
        from transformers import AutoModelForCausalLM as Auto, LlamaForCausalLM, pipeline
        with pytest.raises(ValueError, match="trust_remote_code"):
            Auto.from_pretrained("causal")
        first = Auto.from_pretrained("causal", trust_remote_code=True)
        assert isinstance(first, LlamaForCausalLM) and first.generation_config.eos_token_id == [2, 7]
        first.save_pretrained("again")
        second = Auto.from_pretrained("again", trust_remote_code=True)
        classify = pipeline("text-classification", "classifier", trust_remote_code=True, function_to_apply="none")
        assert classify("w03 w04")[0]["label"] in ("no", "maybe", "yes")
        assert classify("w03 w04", settle_steps=1) != classify("w03 w04")
        ids = torch.tensor({IDS.tolist()})
        outputs = first(ids), second(ids), classify.model(ids), first(ids, settle_steps=5)
        print("", [output.logits.tolist() for output in outputs], sep="\\n")
    """
    with settle_steps(model, 5):
        five_steps = compute_logits(model)
    expected = [compute_logits(model), compute_logits(model), compute_logits(classifier), five_steps]
    stdout = run_python(code, without=["kuramoto_hf", "linsys_hf", "peft", "accelerate"])
    actual = json.loads(stdout.splitlines()[-1])
    torch.testing.assert_close(list(map(torch.tensor, actual)), expected)


@pytest.mark.parametrize("couple_tokens", [False, True])
def test_export_generates_the_same_tokens_and_hidden_states(couple_tokens, output):
    model = build_trained_model(couple_tokens=couple_tokens)
    export_model(model, output)
    exported = load_export(output)
    for options in ({}, {"settle_steps": 5, "num_beams": 2}):
        actual, expected = (m.generate(input_ids=IDS, max_new_tokens=5, **options) for m in (exported, model))
        assert torch.equal(actual, expected)
    actual, expected = (m(IDS, output_hidden_states=True).hidden_states for m in (exported, model))
    torch.testing.assert_close(actual, expected)


def test_continuous_batching_matches_generate_at_the_exported_step_count(output):
    model = build_trained_model(dt=0.05)
    export_model(model, output, steps=1)
    prompts, config = [IDS[0, :3].tolist(), IDS[1].tolist()], GenerationConfig(max_new_tokens=6, eos_token_id=39)
    sizes = ContinuousBatchingConfig(num_blocks=8, page_size=16, max_batch_tokens=32)
    outputs = load_export(output).generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)

    def generate_tokens(steps):
        sequences = [model.generate(torch.tensor([ids]), config, settle_steps=steps)[0] for ids in prompts]
        return [sequence[len(ids) :].tolist() for sequence, ids in zip(sequences, prompts, strict=True)]

    assert [entry.generated_tokens for entry in outputs.values()] == generate_tokens(1) != generate_tokens(None)


def test_server_loader_of_transformers_loads_the_export(model, output):
    from transformers.cli.serving.model_manager import ModelLoader

    export_model(model, output)
    assert_same_logits(ModelLoader("cpu", trust_remote_code=True).load_model_and_processor(str(output))[0], model)


def test_step_count_is_set_on_export_and_on_loading_and_is_saved(model, output, tmp_path):
    export_model(model, output, steps=5)
    load_export(output, steps=9).save_pretrained(tmp_path / "again")
    loaded = [
        (5, load_export(output)),
        (1, load_export(output, settle_steps=1)),
        (9, load_export(tmp_path / "again")),
    ]
    for steps, exported in loaded:
        with settle_steps(model, steps):
            assert_same_logits(exported, model)
    with pytest.raises(UserError, match="steps"):
        export_model(model, output, steps=0)
    with pytest.raises(ValueError, match="steps"):
        load_export(output, settle_steps=0)


def test_config_is_the_base_config_and_builds_on_the_meta_device(model, output):
    export_model(model, output)
    config = AutoConfig.from_pretrained(output, trust_remote_code=True)
    assert (config.hidden_size, config.model_type, config.architectures) == (16, "llama", ["KuramotoLlamaForCausalLM"])
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert empty.state_dict().keys() == load_file(output / "model.safetensors").keys()


def test_blocks_stay_in_float32_in_a_half_precision_export(base_directory, output):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory, dtype=torch.bfloat16))
    export_model(model, output)
    exported = load_export(output)
    dtypes = {("kuramoto" in key, parameter.dtype) for key, parameter in exported.named_parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert_same_logits(exported, model)


@pytest.mark.parametrize(
    "lora_options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": ["lm_head"]},
    ],
)
def test_lora_is_merged_without_changing_the_model(lora_options, output):
    base = build_model(tie_word_embeddings=True)
    base.add_adapter(LoraConfig(r=2, **lora_options), "lora")
    model = build_trained_model(base)
    before = take_snapshot(model)
    export_model(model, output)
    assert take_snapshot(model) == before
    torch.testing.assert_close(compute_logits(load_export(output)), compute_logits(model), atol=1e-4, rtol=1e-4)


def test_trained_embeddings_replace_the_originals_and_stay_tied(output):
    model = build_trained_model(build_model("gpt2"), modules_to_save=["wte"])
    export_model(model, output)
    assert "lm_head.weight" not in load_file(output / "model.safetensors")
    assert_same_logits(load_export(output), model)


def test_adapter_name_selects_the_blocks_and_labels(output):
    model = build_trained_model(build_model(auto_class=AutoModelForSequenceClassification), modules_to_save=["score"])
    model.add_adapter("other", KuramotoConfig(layers=[0], modules_to_save=["score"], **SMALL))
    model.set_adapter("other")
    model.config.id2label = {0: "idle", 1: "busy"}
    expected = compute_logits(perturb(model, seed=3).eval())
    model.set_adapter("default")
    export_model(model, output, adapter_name="other")
    exported = load_export(output, AutoModelForSequenceClassification)
    torch.testing.assert_close(compute_logits(exported), expected)
    assert exported.config.id2label == {0: "idle", 1: "busy"}
    with pytest.raises(UserError, match="adapter_name="):
        export_model(model, output, adapter_name="missing")


def test_export_loads_without_its_head_and_with_another_head(model, output):
    export_model(model, output)
    expected = model.get_base_model().model(IDS)[0]
    torch.testing.assert_close(load_export(output, AutoModel)(IDS)[0], expected)
    torch.testing.assert_close(load_export(output, AutoModelForSequenceClassification).model(IDS)[0], expected)
    with pytest.raises(ValueError, match="lacks weights"):  # This class has another key prefix.
        load_export(output, AutoModelForQuestionAnswering)


@pytest.mark.parametrize("couple_tokens", [False, True])
def test_export_is_a_base_for_new_blocks_and_for_lora(couple_tokens, output, tmp_path):
    first = build_trained_model(couple_tokens=couple_tokens)
    export_model(first, output, processing_class=build_tokenizer())
    with_lora = get_peft_model(load_export(output), LoraConfig(r=2, target_modules="all-linear"))
    assert_same_logits(with_lora, first)

    second = build_trained_model(load_export(output), layers=[0, 1], couple_tokens=couple_tokens)
    assert not any(p.requires_grad for key, p in second.named_parameters() if "kuramoto_exported" in key)
    with second.disable_adapter():
        assert_same_logits(second, first)
    second.save_pretrained(tmp_path / "adapter")
    export_model(second, tmp_path / "stacked")
    export_model(load_export(tmp_path / "stacked"), tmp_path / "again")
    expected = second.generate(input_ids=IDS, max_new_tokens=3, use_cache=False)
    for loaded in (load_kuramoto(tmp_path / "adapter", trust_remote_code=True), load_export(tmp_path / "again")):
        assert_same_logits(loaded, second)
        assert torch.equal(loaded.generate(input_ids=IDS, max_new_tokens=3), expected)
    assert (tmp_path / "again/tokenizer.json").is_file()
    assert_same_logits(second.unload(), first)


def test_offloaded_model_exports_and_export_loads_offloaded(model, base_directory, output, tmp_path):
    offload = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path / "offload"}
    model.save_pretrained(tmp_path / "adapter")
    export_model(load_kuramoto(tmp_path / "adapter", **offload), output)
    for options in ({}, offload):
        assert_same_logits(load_export(output, **options), model)


def test_quantized_model_exports_quantized(base_directory, output, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory, **options))
    export_model(model, output)
    assert_same_logits(load_export(output, device_map="cpu"), model)
    model.save_pretrained(adapter := output.with_name("adapter"))
    export_command.main([str(adapter), "--output_dir", str(output), "--unquantized", "--overwrite_output_dir"])
    assert_same_logits(load_export(output), load_kuramoto(adapter, build_model()))


def test_tokenizer_comes_from_the_loaded_adapter_and_is_required_after_resizing(model, output, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "trained"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    export_model(load_kuramoto(tmp_path / "adapter"), output)
    assert AutoTokenizer.from_pretrained(output, trust_remote_code=True).chat_template == "trained"
    export_model(model, output)
    assert AutoTokenizer.from_pretrained(output, trust_remote_code=True).chat_template is None
    model.resize_token_embeddings(43, mean_resizing=False)
    with pytest.raises(UserError, match="processing_class"):
        export_model(model, output)


def test_loading_never_drops_blocks_silently(model, output):
    export_model(model, output)
    with pytest.raises(UserError, match="would drop the Kuramoto blocks"):
        LlamaForCausalLM.from_pretrained(output)
    tensors = {key: tensor.clone() for key, tensor in load_file(output / "model.safetensors").items()}
    del tensors["model.layers.1.kuramoto_exported.blocks.0.J"]
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks weights.*blocks\.0\.J"):
        load_export(output)


def test_export_overwrites_only_an_earlier_export(model, base_directory, output, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    for directory in (base_directory, tmp_path / "adapter"):
        with pytest.raises(UserError, match="already contains"):
            export_model(model, directory)
    with pytest.raises(UserError, match="no Kuramoto adapter"):
        export_model(build_model(), output)
    export_model(model, output, max_shard_size="8KB")
    export_model(model, output)
    contents = {path.name: path.read_bytes() for path in output.iterdir()}
    assert [name for name in contents if "safetensors" in name] == ["model.safetensors"]
    with pytest.raises(UserError, match="not finite"):
        export_model(perturb(model, size=float("nan")), output)
    assert {path.name: path.read_bytes() for path in output.iterdir()} == contents


def test_export_is_pushed_with_the_privacy_rules_of_an_adapter(model, hub, output, tmp_path):
    export_model(model, output, max_shard_size="8KB")
    for name in ("training_args.bin", "train.csv", "secret.py", "model-backup.safetensors"):
        (output / name).write_text("private words")
    push_folder(output, "tester/export", private=True)
    repo = hub.repos["tester/export"]
    assert repo.private
    for secret in ("private words", "hf_loopback_secret", str(tmp_path)):
        assert [name for name, data in repo.files.items() if secret.encode() in data] == []
    assert_same_logits(exported := load_export("tester/export"), model)
    assert {"README.md", "tokenizer.json", "generation_config.json"} <= repo.files.keys()
    with pytest.raises(ValueError, match="does not upload"):
        exported.push_to_hub("tester/other")

    export_model(model, output)
    push_folder(output, "tester/export")
    assert [name for name in repo.files if "safetensors" in name] == ["model.safetensors"]
    model.push_to_hub("tester/adapter")
    with pytest.raises(UserError, match="is public"):
        push_folder(output, "tester/adapter", private=True)
    with pytest.raises(UserError, match="another kind of model"):
        push_folder(output, "tester/adapter")


def test_command_exports_uploads_and_overwrites_only_on_request(model, hub, output, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    argv = [str(tmp_path / "adapter"), "--output_dir", str(output)]
    with pytest.raises(UserError, match="max_shard_size"):
        export_command.main([*argv, "--max_shard_size", "large"])
    export_command.main([*argv, "--steps", "5", "--hub_model_id", "tester/export", "--hub_private_repo"])
    assert hub.repos["tester/export"].private
    with settle_steps(model, 5):
        assert_same_logits(load_export("tester/export"), model)
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        export_command.main(argv)
    export_command.main([*argv, "--overwrite_output_dir", "--dtype", "bfloat16"])
    assert load_export(output).dtype == torch.bfloat16


def test_export_writes_the_tensors_of_the_model_without_copying_them(model, output, monkeypatch):
    addresses = []
    monkeypatch.setattr(
        "kuramoto_hf.tuner.export.write_tensors",
        lambda _, shard: addresses.extend(t.data_ptr() for t in shard.values()),
    )
    export_model(model, output)
    assert sorted(addresses) == sorted(parameter.data_ptr() for parameter in model.parameters())


def test_persistent_buffers_of_a_block_are_saved_loaded_and_exported(output, tmp_path, monkeypatch):
    original_init = KuramotoBlock.__init__

    def init_with_buffers(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        self.register_buffer("statistics", torch.zeros(3, device=kwargs["device"]))
        self.register_buffer("scratch", torch.zeros(3, device=kwargs["device"]), persistent=False)

    monkeypatch.setattr(KuramotoBlock, "__init__", init_with_buffers)
    model = build_trained_model(layers=[1])
    next(iter_blocks(model))[2].statistics += 2
    model.save_pretrained(tmp_path / "adapter")
    export_model(load_kuramoto(tmp_path / "adapter", build_model()), output)
    tensors = load_file(output / "model.safetensors")
    assert tensors["model.layers.1.kuramoto_exported.blocks.0.statistics"].tolist() == [2, 2, 2]
    assert not any("scratch" in key for key in tensors)


def test_finetune_command_trains_on_an_export(models, finetune, output, output_directory, skip_improvement_check):
    first = build_trained_model(AutoModelForCausalLM.from_pretrained(models / "llama"), layers=[0])
    export_model(first, output)
    finetune(model_name_or_path=output, trust_remote_code=True)
    second = load_kuramoto(output_directory, trust_remote_code=True)
    assert not torch.allclose(compute_logits(second), compute_logits(first))
    with second.disable_adapter():
        assert_same_logits(second, first)
