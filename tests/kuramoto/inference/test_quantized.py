import pytest
import transformers

from kuramoto_hf import cli, load_kuramoto
from kuramoto_hf.cli import evaluate
from tests.kuramoto import tiny

bitsandbytes = pytest.importorskip("bitsandbytes")
QUANTIZED_CLASSES = {"load_in_4bit": bitsandbytes.nn.Linear4bit, "load_in_8bit": bitsandbytes.nn.Linear8bitLt}


@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
@pytest.mark.parametrize("flag", QUANTIZED_CLASSES)
@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_blocks_and_heads_train_and_reload_with_a_quantized_base(finetune, tmp_path, flag, family):
    # DistilBERT's head has two layers, and transformers would spare only the last.
    sizes = {"vocab_size": tiny.VOCAB_SIZE, "dim": 64, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    encoder = transformers.DistilBertModel(transformers.DistilBertConfig(initializer_range=0.2, **sizes))
    base = tiny.build_causal_lm(hidden_size=64, intermediate_size=64) if family == "llama" else encoder
    for module in base, tiny.build_tokenizer():
        module.save_pretrained(tmp_path / "base")
    file = tiny.write_records(
        tmp_path / "records.csv",
        (tiny.make_pair_records() if family == "llama" else tiny.make_classification_records())[::5],
    )
    overrides = {flag: True, "train_file": file, "validation_file": file, "max_steps": 6}
    trained = finetune(model_name_or_path=tmp_path / "base", **overrides)
    assert trained["eval_loss"] < trained["base_eval_loss"]
    quantized = [
        name
        for name, module in load_kuramoto(tmp_path / "out").named_modules()
        if isinstance(module, QUANTIZED_CLASSES[flag])
    ]
    assert quantized
    assert all(".layer" in name and "kuramoto" not in name for name in quantized)
    reloaded = evaluate.main([str(tmp_path / "out"), "--test_file", str(file)])
    for name in "eval_loss", "base_eval_loss":
        assert reloaded[name] == pytest.approx(trained[name], abs=1e-4)


def test_unquantized_adapter_runs_quantized(finetune, tmp_path, pairs_file, capsys):
    finetune()
    argv = [str(tmp_path / "out"), "--test_file", str(pairs_file)]
    reference, quantized = (evaluate.main(argv + extra)["eval_loss"] for extra in ([], ["--load_in_8bit"]))
    assert reference != quantized == pytest.approx(reference, abs=0.1)
    capsys.readouterr()
    cli.main(["generate", argv[0], "--prompt", "a", "--max_new_tokens", "2", "--load_in_8bit"])
    assert capsys.readouterr().out
