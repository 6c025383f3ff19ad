import pytest
import torch
from torch._dynamo.utils import counters

from kuramoto_hf.runtime import compilation
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import assert_same_weights


def raise_compiler_error(*_, **__):
    raise RuntimeError("Cannot find a working triton installation.")


@pytest.mark.parametrize(
    ("compile_function", "message"),
    [
        (lambda _: raise_compiler_error, "triton"),
        (lambda function: lambda *args, **kwargs: -function(*args, **kwargs), "differs from the eager"),
    ],
)
def test_failing_or_inaccurate_compiler_is_not_used(finetune, monkeypatch, capsys, compile_function, message):
    shared_flags = {"max_steps": 2, "overwrite_output_dir": True}
    expected = finetune(**shared_flags, compile_layers="no")
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function))
    with pytest.raises(UserError, match=f"--compile_layers yes: .*{message}"):
        finetune(**shared_flags, compile_layers="yes")
    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    assert finetune(**shared_flags)["eval_loss"] == expected["eval_loss"]
    assert "compiled layers" not in capsys.readouterr().out


def test_each_layer_runs_with_its_block_in_a_shared_graph(job, tmp_path, monkeypatch):
    layer_count = 6
    tiny.build_causal_lm(num_hidden_layers=layer_count).save_pretrained(tmp_path / "deep")
    tiny.build_tokenizer().save_pretrained(tmp_path / "deep")
    graphs, calls, compile_function = [], [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append({id(tensor) for tensor in inputs}) or graph(*inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", lambda *args, **kwargs: compile_function(*args, **kwargs, backend=record_graph)
    )
    opened_job = job(model_name_or_path=tmp_path / "deep", compile_layers="yes", layers="all", max_steps=1)
    trainer = opened_job.create_trainer(model := opened_job.load_model())
    calls.clear()
    trainer.train()
    # The first layer's input has no gradient, and the initial check runs single examples.
    assert len(graphs) <= 2 * 2 < layer_count
    assert len(calls) == layer_count
    for layer, input_ids in zip(model.get_base_model().model.layers, calls, strict=True):
        assert {id(layer.mlp.up_proj.weight), id(layer.kuramoto.blocks["default"].out.weight)} <= input_ids


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"compile_layers": "yes"}, {"torch_compile": True}], ids=str)
def test_compiled_training_matches_eager_weights(finetune, tmp_path, output_directory, overrides):
    torch._dynamo.reset()
    counters.clear()
    shared_flags = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 3}
    finetune(output_dir=tmp_path / "eager", **shared_flags)
    assert not counters["stats"]["unique_graphs"]
    finetune(**shared_flags, **overrides)
    assert counters["stats"]["unique_graphs"]
    assert_same_weights(output_directory, tmp_path / "eager", atol=1e-4)
