import pytest
import torch
from safetensors.torch import load_file

from kuramoto_hf.cli import finetune
from kuramoto_hf.training.job import Job

pytestmark = pytest.mark.pretrained


def test_default_model_learns_the_default_text(tmp_path):
    results = finetune.main(["--output_dir", str(tmp_path)])
    assert results["eval_loss"] < results["base_eval_loss"] - 0.1


def test_distilgpt2_learns_e2e_and_a_new_process_reproduces_its_logits(tmp_path, request, monkeypatch, run_python):
    file = request.config.rootpath.parent / "shared" / "data" / "e2e" / "train.csv"
    if not file.exists():
        pytest.skip("needs the E2E data")
    models, load = [], Job.load_model
    monkeypatch.setattr(Job, "load_model", lambda job: models.append(load(job)) or models[0])
    flags = "--model_name_or_path distilbert/distilgpt2 --prompt_column mr --completion_column ref --layers 2 4"
    flags += " --max_steps 40 --max_eval_samples 64 --dtype float32 --use_cpu"
    results = finetune.main([*flags.split(), "--train_file", str(file), "--output_dir", str(tmp_path / "out")])
    assert results["base_eval_loss"] - results["eval_loss"] >= 0.7
    run_python("""
        import torch
        from safetensors.torch import save_file
        from kuramoto_hf import load_kuramoto
        from kuramoto_hf.runtime.frozen import use_faster_kernels

        model, ids = load_kuramoto("out"), torch.arange(100, 130)[None]
        reference = model(ids).logits.detach()
        use_faster_kernels(model)
        save_file({"reference": reference, "with the kernels of training": model(ids).logits.detach()}, "logits")
    """)
    trained, fresh = models[0].eval()(torch.arange(100, 130)[None]).logits, load_file(tmp_path / "logits")
    assert torch.equal(fresh["with the kernels of training"], trained)
    torch.testing.assert_close(fresh["reference"], trained, atol=1e-3, rtol=0)
