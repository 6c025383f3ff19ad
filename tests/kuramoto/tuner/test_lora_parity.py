"""Each test runs with LoRA and with blocks. LoRA is the oracle: what holds for it must hold for them."""

import copy
import logging
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft import AutoPeftModelForSequenceClassification as AutoPeftClassifier
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    pipeline,
)

from kuramoto_hf import KuramotoConfig
from tests.kuramoto.models import IDS, SMALL, build_model, build_tokenizer, compute_logits, perturb

BASE = "tester/base"
DATASET = Dataset.from_dict({"input_ids": IDS.tolist() * 2, "labels": IDS.tolist() * 2})
TRAINING_OPTIONS = {
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "bf16": False,
}
METHODS = {
    "lora": lambda **options: LoraConfig(r=2, **options),
    "blocks": lambda **options: KuramotoConfig(**SMALL, **options),
}


@pytest.fixture(params=METHODS)
def config(request):
    return METHODS[request.param]


@pytest.fixture
def base(hub, base_directory):
    hub.publish(BASE, base_directory)
    return lambda auto_class=AutoModelForCausalLM, **options: auto_class.from_pretrained(BASE, **options)


@pytest.fixture(params=["directory", "hub"])
def publish(request, hub, tmp_path):
    """Store a model with its tokenizer, and return the name by which it loads."""

    def store(model, name="first"):
        if request.param == "hub":
            for entry in (model, build_tokenizer()):
                entry.push_to_hub(f"tester/{name}")
            return f"tester/{name}"
        for entry in (model, build_tokenizer()):
            entry.save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return store


def build_peft_model(base, config, seed=1):
    return perturb(get_peft_model(base, config), seed, size=1.0).eval()


def test_every_loader_returns_the_trained_model(config, base, publish):
    model = build_peft_model(base(), config())
    source, passed_base = publish(model), base()
    passed_base.load_adapter(source)
    assert type(PeftConfig.from_pretrained(source)) is type(config())
    loaders = (AutoPeftModel, AutoPeftModelForCausalLM, AutoModelForCausalLM, LlamaForCausalLM)
    for loaded in (
        passed_base,
        PeftModel.from_pretrained(base(), source),
        *(x.from_pretrained(source) for x in loaders),
    ):
        assert torch.equal(compute_logits(loaded), compute_logits(model))
        assert not any(weight.requires_grad for key, weight in loaded.named_parameters() if "default" in key)


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_classifier_loads_through_auto_peft_model(config, base, publish, task):
    head = base(AutoModelForSequenceClassification, num_labels=3)
    model = build_peft_model(head, config(task_type=task, modules_to_save=["score"]))
    assert torch.equal(
        compute_logits(AutoPeftClassifier.from_pretrained(publish(model), num_labels=3)), compute_logits(model)
    )


def test_transformers_lists_switches_disables_and_deletes_adapters(config, base, publish, tmp_path):
    first, second = build_peft_model(base(), config()), build_peft_model(base(), config(), seed=2)
    model = AutoModelForCausalLM.from_pretrained(publish(first))
    assert model.active_adapters() == ["default"]
    model.load_adapter(publish(second, "second"), adapter_name="second")
    assert model.active_adapters() == ["second"]
    assert torch.equal(compute_logits(model), compute_logits(second))
    model.save_pretrained(tmp_path / "active")
    assert torch.equal(compute_logits(PeftModel.from_pretrained(base(), tmp_path / "active")), compute_logits(second))
    with pytest.raises(ValueError, match="second"):
        model.load_adapter(publish(second, "second"), adapter_name="second")
    model.set_adapter("default")
    model.disable_adapters()
    assert torch.equal(compute_logits(model), compute_logits(base()))
    model.enable_adapters()
    model.delete_adapter("second")
    assert torch.equal(compute_logits(model), compute_logits(first))
    model.delete_adapter("default")
    model.save_pretrained(tmp_path / "plain")
    assert (tmp_path / "plain/model.safetensors").exists()


def test_transformers_adds_several_adapters_and_takes_a_state_dict(config):
    model = build_model()
    for name in ("one", "two"):
        model.add_adapter(config(), name)
    assert {"one" in key for key, weight in perturb(model).named_parameters() if weight.requires_grad} == {False}
    other = build_model()
    other.load_adapter(peft_config=config(), adapter_state_dict=model.get_adapter_state_dict("two"))
    assert torch.equal(compute_logits(other), compute_logits(model))
    assert not torch.equal(compute_logits(other), compute_logits(build_model()))


@pytest.mark.parametrize("config", [*METHODS.values(), partial(KuramotoConfig, **SMALL, couple_tokens=True)])
@pytest.mark.parametrize("beams", [1, 3])
def test_adapter_names_selects_an_adapter_per_sequence(config, beams):
    model = build_peft_model(build_model(), config(task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
    model.add_adapter("other", config(task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
    model.set_adapter("other")
    ids, options = IDS[[0, 1, 0]], {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams}

    def compute_outputs(**names):
        return model(input_ids=ids, **names).logits.detach(), model.generate(input_ids=ids, **options, **names)

    perturb(model, seed=2, size=1.0).eval()
    other = compute_outputs()
    model.set_adapter("default")
    default = compute_outputs()
    with model.disable_adapter():
        baseline = compute_outputs()
    for part, mixed in enumerate(compute_outputs(adapter_names=["other", "default", "__base__"])):
        torch.testing.assert_close(mixed, torch.stack([other[part][0], default[part][1], baseline[part][2]]))
    assert torch.equal(compute_outputs()[0], default[0])
    for names, message in ((["default", "default", "typo"], "typo"), (["default"] * 2, "Length")):
        with pytest.raises(ValueError, match=message):
            copy.deepcopy(model)(input_ids=ids, adapter_names=names)
    with pytest.raises(ValueError, match="training mode"):
        model.train()(input_ids=ids, adapter_names=["default"] * 3)


def test_config_argument_overrides_the_saved_config(config, base, publish):
    model = build_peft_model(base(), config())
    changed = PeftConfig.from_pretrained(source := publish(model))
    scale = "lora_alpha" if isinstance(changed, LoraConfig) else "gain"
    setattr(changed, scale, 1e-9)
    loaded = PeftModel.from_pretrained(base(), source, config=changed)
    assert getattr(loaded.peft_config["default"], scale) == 1e-9
    torch.testing.assert_close(compute_logits(loaded), compute_logits(base()))


def test_low_cpu_mem_usage_is_exact_and_torch_device_is_used(config, base, publish):
    model = build_peft_model(base(), config(modules_to_save=["lm_head"]))
    source = publish(model)
    loaded = PeftModel.from_pretrained(base(), source, low_cpu_mem_usage=True, torch_device="cpu")
    assert torch.equal(compute_logits(loaded), compute_logits(model))
    with pytest.raises(Exception, match="nowhere"):
        PeftModel.from_pretrained(base(), source, torch_device="nowhere")


def test_load_adapter_with_is_trainable_requires_grad(config, base, publish):
    source = publish(build_peft_model(base(), config()))
    model = PeftModel.from_pretrained(base(), source)
    model.load_adapter(source, "other", is_trainable=True)
    assert {"other" in key for key, weight in model.named_parameters() if weight.requires_grad} == {True}


def test_pipeline_uses_the_adapter_without_warnings(config, base, publish, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = build_peft_model(base(), config())
    for pipe in (
        pipeline("text-generation", model, tokenizer=build_tokenizer()),
        pipeline("text-generation", publish(model)),
    ):
        [result] = pipe("w03 w09 w04 w17 w08 w05", max_new_tokens=5, do_sample=False, return_tensors=True)
        assert result["generated_token_ids"] == model.generate(input_ids=IDS[:1], max_new_tokens=5)[0].tolist()
    assert "is not supported for" not in caplog.text


def test_trainer_resumes_exactly_and_every_checkpoint_loads(config, base, tmp_path):
    def build_trainer(directory):
        torch.manual_seed(0)
        schedule = {"max_steps": 4, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "learning_rate": 0.05}
        # The highest loss counts as best, so that reloading the best checkpoint must change the model.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        arguments = TrainingArguments(directory, **schedule, **best, **TRAINING_OPTIONS)
        return Trainer(get_peft_model(base(), config()), arguments, None, DATASET, DATASET)

    def load_logits(directory):
        return compute_logits(AutoPeftModel.from_pretrained(str(directory)))

    uninterrupted, resumed = build_trainer(tmp_path / "whole"), build_trainer(tmp_path / "resumed")
    uninterrupted.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-3"))
    last = load_logits(tmp_path / "whole/checkpoint-4")
    assert torch.equal(last, load_logits(tmp_path / "resumed/checkpoint-4"))
    assert uninterrupted.evaluate()["eval_loss"] == pytest.approx(uninterrupted.state.best_metric)
    assert torch.equal(load_logits(uninterrupted.state.best_model_checkpoint), compute_logits(uninterrupted.model))
    assert not torch.equal(last, compute_logits(uninterrupted.model))


def compute_log_probability(model, *ids):
    ids = torch.tensor([ids])
    return -model(input_ids=ids, labels=ids).loss.item()


def train_and_reload(trainer):
    trainer.train()
    trainer.save_model()
    return AutoPeftModel.from_pretrained(trainer.args.output_dir)


def test_supervised_fine_tuning_learns_its_text(config, base, tmp_path):
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(str(tmp_path / "run"), max_steps=5, learning_rate=0.05, **TRAINING_OPTIONS)
    records = Dataset.from_dict({"text": ["w03 w09 w04 w17"] * 4})
    model = train_and_reload(SFTTrainer(BASE, arguments, train_dataset=records, peft_config=config()))
    assert compute_log_probability(model, 3, 9, 4, 17) > compute_log_probability(base(), 3, 9, 4, 17) + 0.01


@pytest.mark.parametrize("is_new", [True, False])
def test_dpo_learns_a_preference_from_a_new_or_a_trained_adapter(config, base, tmp_path, is_new):
    from trl import DPOConfig, DPOTrainer

    def compute_margin(model):
        return compute_log_probability(model, 3, 9, 4) - compute_log_probability(model, 3, 9, 17)

    start = base() if is_new else perturb(get_peft_model(base(), config()), size=0.05)
    before = compute_margin(start)
    records = Dataset.from_list([{"prompt": "w03 w09", "chosen": " w04 ", "rejected": " w17 "}] * 4)
    arguments = DPOConfig(str(tmp_path / "run"), max_steps=5, learning_rate=0.05, logging_steps=1, **TRAINING_OPTIONS)
    trainer = DPOTrainer(start, args=arguments, train_dataset=records, peft_config=config() if is_new else None)
    assert compute_margin(train_and_reload(trainer)) > before + 0.01
    rewards = [entry["rewards/margins"] for entry in trainer.state.log_history if "rewards/margins" in entry]
    assert rewards[0] == pytest.approx(0, abs=1e-6)  # The reference is the model as it was at the start.
    assert rewards[-1] > 1e-3


def test_grpo_increases_the_reward(config, base, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    def reward_high_token_ids(completion_ids, **unused):
        return [float(ids[0] >= 20) for ids in completion_ids]

    def compute_reward_probability(model):
        return compute_logits(model, IDS[:1, :2])[0, -1].softmax(-1)[20:].sum()

    sizes = {"per_device_train_batch_size": 32, "num_generations": 32, "max_completion_length": 1, "max_steps": 4}
    arguments = GRPOConfig(str(tmp_path / "run"), learning_rate=0.05, beta=0.01, **TRAINING_OPTIONS | sizes)
    records = Dataset.from_dict({"prompt": ["w03 w09"] * 4})
    model = train_and_reload(GRPOTrainer(BASE, reward_high_token_ids, arguments, records, peft_config=config()))
    assert compute_reward_probability(model) > compute_reward_probability(base()) + 1e-3


def test_a_sentence_transformer_saves_and_reloads(config, hub, tmp_path):
    from sentence_transformers import SentenceTransformer

    for part in (build_model("bert", AutoModel), build_tokenizer()):
        part.save_pretrained(tmp_path / "encoder")
    hub.publish(BASE, tmp_path / "encoder")
    model = SentenceTransformer(BASE)
    baseline = model.encode(texts := ["w03 w09 w04", "w17"], convert_to_tensor=True)
    model.add_adapter(config(task_type="FEATURE_EXTRACTION"))
    expected = perturb(model).encode(texts, convert_to_tensor=True)
    assert not torch.allclose(expected, baseline)
    model.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    hub.publish("tester/sentences", tmp_path / "saved")
    for source in (str(tmp_path / "saved"), "tester/sentences"):
        assert torch.equal(SentenceTransformer(source).encode(texts, convert_to_tensor=True), expected)


def test_onnx_export_matches_at_another_sequence_length(config, tmp_path):
    from onnx.reference import ReferenceEvaluator

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build_peft_model(
                build_model("bert", AutoModel, num_hidden_layers=1, attn_implementation="eager"), config()
            )

        def forward(self, ids):
            return self.model(input_ids=ids).last_hidden_state

    model, file = Encoder().eval(), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (IDS,), file, input_names=["ids"], dynamic_axes={"ids": [0, 1]}, dynamo=False)
    [states] = ReferenceEvaluator(file).run(None, {"ids": IDS[:1, :4].numpy()})
    torch.testing.assert_close(torch.from_numpy(states), model(IDS[:1, :4]), atol=1e-4, rtol=1e-4)


def test_lora_makes_no_more_requests_with_this_package_imported(base, hub, run_python, tmp_path):
    build_peft_model(base(), METHODS["lora"]()).push_to_hub("tester/lora")
    code = f"""
        import urllib.request
        from peft import PeftModel
        from transformers import AutoModelForCausalLM as Auto
        for name in ("before", "after"):
            for load in (
                lambda: PeftModel.from_pretrained(Auto.from_pretrained({BASE!r}), "tester/lora", cache_dir=name),
                lambda: Auto.from_pretrained("tester/lora", cache_dir=name + "-auto"),
            ) * 2:
                load()
                urllib.request.urlopen({hub.url + "/api/whoami-v2"!r})
            import kuramoto_hf
    """
    hub.requests.clear()
    run_python(code)
    counts = [len(part.split()) for part in " ".join(hub.requests).split("/api/whoami-v2")]
    assert all(0 < after <= before for before, after in zip(counts[:4], counts[4:8], strict=True))


def test_server_loads_the_adapter_with_its_eos_tokens(config, base):
    from transformers.cli.serving.model_manager import ModelLoader

    model, loader = build_peft_model(base(), config()), ModelLoader("cpu", trust_remote_code=True)
    model.generation_config.eos_token_id = [2, 7]
    model.push_to_hub("tester/served")
    if isinstance(config(), LoraConfig):  # The server needs these, and LoRA's users push them separately.
        for part in (model.config, model.generation_config, build_tokenizer()):
            part.push_to_hub("tester/served")
    assert loader.load_config("tester/served")[1].eos_token_id == [2, 7]
    assert torch.equal(compute_logits(loader.load_model_and_processor("tester/served")[0]), compute_logits(model))
