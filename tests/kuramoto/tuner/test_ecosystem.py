import copy
import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

from kuramoto_hf import KuramotoConfig, inject_kuramoto, load_kuramoto
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.tuner.export import export_model
from tests.kuramoto.models import IDS, SMALL, build_model, build_tokenizer, build_trained_model, compute_logits, perturb


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}])
def test_cached_and_uncached_generation_agree(options):
    model, common = build_trained_model(), {"input_ids": IDS, "max_new_tokens": 8}
    uncached = model.generate(**common, use_cache=False, num_beams=options.get("num_beams", 1))
    assert model.generate(**common, **options).tolist() == uncached.tolist()
    assert uncached.tolist() != build_model().generate(**common, **options).tolist()


def test_hidden_states_include_the_blocks_even_if_they_were_recorded_before_injection():
    base = build_model()
    baseline = base(IDS, output_hidden_states=True).hidden_states
    model = build_trained_model(base, [1])
    states = model(IDS, output_hidden_states=True).hidden_states
    [(_, _, block)] = iter_blocks(model)
    assert torch.equal(states[1], baseline[1])
    torch.testing.assert_close(states[2], block(baseline[2]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_independent_blocks(duplicate):
    model = build_trained_model()
    expected, duplicate_model = compute_logits(model), duplicate(model)
    assert torch.equal(compute_logits(duplicate_model), expected)
    assert not torch.equal(compute_logits(perturb(duplicate_model)), expected)
    assert torch.equal(compute_logits(duplicate_model.unload()), compute_logits(build_model()))
    assert torch.equal(compute_logits(model), expected)


def test_model_compiles_as_one_graph_without_recompiling():
    model = build_trained_model().get_base_model().train()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(IDS, use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(IDS, use_cache=False).logits, compute_logits(model))


def test_named_adapters_switch_save_load_and_delete(tmp_path):
    model = build_trained_model(modules_to_save=["lm_head"])
    first = compute_logits(model)
    model.add_adapter("other", KuramotoConfig(layers=[2, 3], H=6, modules_to_save=["norm"]))
    assert torch.equal(compute_logits(model), first)
    model.set_adapter("other")
    assert torch.equal(compute_logits(model), compute_logits(build_model()))
    second = compute_logits(perturb(model, seed=2))
    model.save_pretrained(tmp_path)

    loaded = load_kuramoto(tmp_path, build_model())
    loaded.load_adapter(tmp_path / "other", "other")
    assert torch.equal(compute_logits(loaded), first)
    loaded.set_adapter("other")
    loaded.delete_adapter("default")
    assert torch.equal(compute_logits(loaded), second)
    assert [path for path, *_ in iter_blocks(loaded)] == ["model.layers.2", "model.layers.3"]
    assert torch.equal(compute_logits(load_kuramoto(tmp_path, build_model(), subfolder="other")), second)
    with pytest.raises(ValueError, match="adapter_name="):
        model.push_to_hub("tester/blocks")


@pytest.mark.parametrize(
    ("task", "auto_class"), [("CAUSAL_LM", AutoModelForCausalLM), ("SEQ_CLS", AutoModelForSequenceClassification)]
)
def test_peft_task_types_train_and_reload(task, auto_class, tmp_path):
    model = perturb(get_peft_model(build_model(auto_class=auto_class), KuramotoConfig(task_type=task, **SMALL)))
    model.save_pretrained(tmp_path)
    loaded = load_kuramoto(tmp_path, build_model(auto_class=auto_class))
    assert type(loaded) is type(model)
    assert torch.equal(compute_logits(loaded), compute_logits(model))


def test_lora_combined_with_blocks_trains_and_reloads(base_directory, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(base_directory)
    base.add_adapter(LoraConfig(r=2, target_modules="all-linear"), "lora")
    model = build_trained_model(base)
    model(input_ids=IDS, labels=IDS).loss.backward()
    keys_with_grad = [key for key, weight in model.named_parameters() if weight.grad is not None]
    assert {"lora" if "lora_" in key else key.split(".")[5] for key in keys_with_grad} == {"lora", "kuramoto"}
    with model.disable_adapter():
        assert torch.equal(compute_logits(model), compute_logits(build_model()))
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "both")), compute_logits(model))
    assert torch.equal(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "both")), compute_logits(model))


def test_unsupported_ways_of_adding_lora_raise_with_a_remedy():
    lora = LoraConfig(r=2, target_modules=["q_proj"])
    with pytest.raises(ValueError, match=r"base\.add_adapter"):
        inject_kuramoto(get_peft_model(build_model(), lora))
    model = build_trained_model()
    expected = compute_logits(model)
    with pytest.raises(ValueError, match="then inject"):
        model.get_base_model().add_adapter(lora, "lora")
    with pytest.raises(ValueError, match="then inject"):
        get_peft_model(model.get_base_model(), lora, "lora")
    assert torch.equal(compute_logits(model), expected)


@pytest.mark.parametrize("call", ["merge_and_unload", "merge_adapter"])
def test_merging_raises_and_suggests_export_model(call):
    with pytest.raises(ValueError, match=r"not linear.*export_model"):
        getattr(build_trained_model(), call)()


def test_offloaded_base_supports_injection_saving_and_loading(base_directory, tmp_path):
    device_map = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "disk"}
    offload = {"device_map": {**device_map, "model.rotary_emb": "cpu"}, "offload_folder": tmp_path / "offload"}
    base = AutoModelForCausalLM.from_pretrained(base_directory, **offload)
    assert base.model.layers[1].mlp.up_proj.weight.is_meta
    model = build_trained_model(base)
    assert not torch.equal(compute_logits(model), compute_logits(build_model()))
    model.save_pretrained(tmp_path / "blocks")
    for options in ({}, offload):
        torch.testing.assert_close(compute_logits(load_kuramoto(tmp_path / "blocks", **options)), compute_logits(model))


def test_adapter_of_a_quantized_base_trains_and_loads_unquantized(base_directory, tmp_path, monkeypatch):
    # On some processors bitsandbytes repacks weights for inference, with a kernel that needs wider layers.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    quantization_options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    base = AutoModelForCausalLM.from_pretrained(base_directory, **quantization_options)
    before = compute_logits(base)
    assert not torch.equal(before, compute_logits(build_model()))
    model = inject_kuramoto(base, **SMALL)
    assert torch.equal(compute_logits(model), before)
    perturb(model)(IDS, labels=IDS).loss.backward()
    assert all("kuramoto" in key and p.grad.any() for key, p in model.named_parameters() if p.requires_grad)
    model.save_pretrained(tmp_path / "blocks")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "blocks")), compute_logits(model))
    torch.testing.assert_close(
        compute_logits(load_kuramoto(tmp_path / "blocks", build_model())), compute_logits(model), atol=0.05, rtol=0
    )


def test_small_updates_are_kept_when_trl_trains_on_a_quantized_base(base_directory, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    model = AutoModelForCausalLM.from_pretrained(
        base_directory, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    model = perturb(inject_kuramoto(model, **SMALL), size=0.01)
    arguments = SFTConfig(str(tmp_path), max_steps=1, learning_rate=4e-4, bf16=True, use_cpu=True, report_to=[])
    trainer = SFTTrainer(model, arguments, train_dataset=Dataset.from_dict({"text": ["w03 w09 w04 w17"] * 4}))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    trainer.train()
    assert {(type(parameter), parameter.dtype) for parameter in parameters} == {(torch.nn.Parameter, torch.float32)}
    changed_fractions = [(p != initial).float().mean() for p, initial in zip(parameters, initial_values, strict=True)]
    assert min(changed_fractions) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("default_steps", "requested_steps"), [(None, 1), (1, 2)], ids=["adapter", "export"])
def test_transformers_serve_uses_the_blocks_and_the_step_count(
    base_directory, tmp_path, default_steps, requested_steps
):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory), dt=0.05)
    directory = str(tmp_path / "served")
    if default_steps:
        export_model(model, directory, default_steps)
    else:
        for part in (model, build_tokenizer()):
            part.save_pretrained(directory)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--trust-remote-code", "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    command = [Path(sys.executable).with_name("transformers"), "serve", directory, *flags]

    def request_completion(**fields):
        body = json.dumps({"model": directory, "prompt": "w03 w09 w04", "max_tokens": 6, "temperature": 0, **fields})
        request = Request(
            f"http://127.0.0.1:{port}/v1/completions", body.encode(), {"Content-Type": "application/json"}
        )
        return json.load(urlopen(request, timeout=120))["choices"][0]["text"].strip()

    def generate_text(model, **options):
        ids = model.generate(input_ids=IDS[:1, :3], max_new_tokens=6, **options)[0, 3:]
        return build_tokenizer().decode(ids, skip_special_tokens=True)

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Uvicorn running" in line for line in server.stderr)
            answers = [
                request_completion(generation_config=json.dumps({"settle_steps": requested_steps})),
                request_completion(),
            ]
        finally:
            server.terminate()
    assert answers == [generate_text(model, settle_steps=steps) for steps in (requested_steps, default_steps)]
    assert len({*answers, generate_text(build_model())}) == 3
