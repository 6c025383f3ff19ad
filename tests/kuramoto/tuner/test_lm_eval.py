"""lm-evaluation-harness scores an adapter and an export, with the step count as a model argument."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from kuramoto_hf.tuner.export import export_model
from tests.kuramoto.models import build_tokenizer, build_trained_model

pytest.importorskip("lm_eval")


@pytest.mark.slow
def test_harness_scores_an_adapter_and_an_export_at_the_requested_steps(base_directory, tmp_path, run_python):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory), dynamics="original", dt=0.1)
    for part in (model, build_tokenizer()):
        part.save_pretrained(tmp_path / "adapter")
    export_model(model, tmp_path / "export")
    (tmp_path / "records.jsonl").write_text('{"prompt": "w03 w09", "answer": "w04"}\n')
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "records.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "prompt",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    code = f"""
        import lm_eval
        scores = []
        for arguments in ("adapter", "adapter,steps=7", "export", "export,steps=7"):
            model_args = f"pretrained={{arguments}},trust_remote_code=True"
            output = lm_eval.simple_evaluate("hf", model_args, [{task!r}], device="cpu", bootstrap_iters=0)
            scores.append(output["results"]["local"]["perplexity,none"])
        print(scores)
    """
    actual = json.loads(run_python(code, without=["kuramoto_hf", "linsys_hf"]).splitlines()[-1])
    logits = [model(torch.tensor([[3, 9]]), settle_steps=steps).logits[0, -1] for steps in (None, 7)]
    expected = [1 / entry.softmax(-1)[4].item() for entry in logits]
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)
    assert actual == pytest.approx(expected * 2, rel=1e-4)
