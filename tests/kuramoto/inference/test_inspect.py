import re

import pytest
from transformers import AutoModelForCausalLM

from kuramoto_hf import settle_steps, trace
from kuramoto_hf.analysis.tracing import disable_coupling
from kuramoto_hf.cli import inspect as inspection
from linsys_hf._shared.errors import UserError
from tests.kuramoto.models import build_tokenizer, build_trained_model
from tests.kuramoto.results import run_finetune


def parse_losses(text):
    return {int(steps): float(loss) for steps, loss in re.findall(r"(?m)^ +(\d+)  (\d\.\d{5})", text)}


def test_inspect_measures_a_text_and_keeps_an_existing_figure(base_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, text = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory)), "w03 w09 w04 w17"
    model.save_pretrained("blocks")
    inspection.main(["blocks", "--text", text, "--settle_steps", "1"])
    printed, ids = capsys.readouterr().out, build_tokenizer()(text, return_tensors="pt").input_ids
    with settle_steps(model, 1):
        one_step = model(ids, labels=ids).loss.item()
    assert parse_losses(printed) == pytest.approx({1: one_step, 2: model(ids, labels=ids).loss.item()}, abs=1e-5)
    assert re.search(rf"model.layers.2 +{trace(model, {'input_ids': ids})[1].change.mean():.1%}", printed)
    assert inspection.DEFAULT_FIGURE.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="exists"):
        inspection.main(["blocks"])


def test_inspect_uses_the_validation_data_of_the_run(base_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "records.csv").write_text(
        "prompt,completion\n" + "".join(f"w{i} w05,w07 w{i}\n" for i in range(10, 40))
    )
    flags = ["--train_file", "records.csv", "--max_steps", "2", "--dtype", "float32", "--H", "4"]
    results = run_finetune(["--model_name_or_path", str(base_directory), *flags])
    inspection.main(["--settle_steps", "64"])
    losses = parse_losses(capsys.readouterr().out)
    assert losses == pytest.approx({2: results["eval_loss"], 64: results["eval_loss"]}, abs=1e-4)


@pytest.mark.parametrize("coupling", ["entity", "attention"])
def test_inspect_disables_the_coupling_and_maps_basins(coupling, base_directory, tmp_path, capsys):
    model, text = (
        build_trained_model(
            AutoModelForCausalLM.from_pretrained(base_directory), [1], couple_tokens=True, coupling=coupling
        ),
        "w03 w09 w04",
    )
    model.save_pretrained(tmp_path / "blocks")
    flags = [str(tmp_path / "blocks"), "--text", text, "--settle_steps", "8", "--figure"]
    inspection.main([*flags, str(tmp_path / "steps.png")])
    ids = build_tokenizer()(text, return_tensors="pt").input_ids
    with disable_coupling(model):
        printed_loss = capsys.readouterr().out.partition("disabled: ")[2].split()[0]
        assert float(printed_loss) == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)
    inspection.main([*flags, str(tmp_path / "basin.png"), "--basin", "--res", "6"])
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("steps.png", "basin.png"))
