import itertools
import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard, create_repo
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from linsys_hf import LoopedTransformer, LoopedTransformerConfig
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.checkpoints import PUBLISHED_REPO
from linsys_hf.modeling.looped import compute_rotary_table
from tests.linsys.support import (
    AUTHORS_DATA,
    DATA,
    assert_logits_match_authors,
    build_batch,
    build_tiny_model,
    needs_authors_data,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Assuming 8")
OLD_FILE = "checkpoints/pk8_b1024/model_2000.pt"


@pytest.mark.parametrize("checkpoint", [None, OLD_FILE])
def test_authors_repo_loads_by_fetching_one_file(hub, authors_repo, checkpoint):
    hub.publish(PUBLISHED_REPO, authors_repo)
    model = LoopedTransformer.from_pretrained(PUBLISHED_REPO, checkpoint=checkpoint)
    assert hub.downloads == [(PUBLISHED_REPO, checkpoint or "model.pt")]
    assert (model.dtype, model.training) == (torch.float32, False)
    assert_logits_match_authors(model)


@needs_authors_data
@pytest.mark.parametrize("checkpoint", [None, OLD_FILE])
def test_files_written_by_the_authors_code_load(checkpoint):
    assert_logits_match_authors(LoopedTransformer.from_pretrained(AUTHORS_DATA / "repo", checkpoint=checkpoint))


def test_auto_model_loads_the_authors_repo_with_a_config(hub, authors_repo):
    hub.publish(PUBLISHED_REPO, authors_repo)
    assert_logits_match_authors(AutoModel.from_pretrained(PUBLISHED_REPO, config=LoopedTransformerConfig()))


def test_revision_cache_dir_and_offline_mode_are_applied(hub, authors_repo, tmp_path, monkeypatch):
    first = hub.publish(PUBLISHED_REPO, authors_repo)
    hub.repos[PUBLISHED_REPO].commit({"model.pt": b"a later, corrupt upload"})
    with pytest.raises(UserError, match="corrupt"):
        LoopedTransformer.from_pretrained(PUBLISHED_REPO)
    LoopedTransformer.from_pretrained(PUBLISHED_REPO, revision=first, cache_dir=tmp_path, token="hf_other")
    with pytest.raises(OSError, match="not a valid git identifier"):
        LoopedTransformer.from_pretrained(PUBLISHED_REPO, revision="nonexistent")
    with pytest.raises(FileNotFoundError, match=r"has no model_1\.pt"):
        LoopedTransformer.from_pretrained(PUBLISHED_REPO, checkpoint="model_1.pt")
    hub.repos[PUBLISHED_REPO].head = first
    LoopedTransformer.from_pretrained(PUBLISHED_REPO, cache_dir=tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_logits_match_authors(LoopedTransformer.from_pretrained(PUBLISHED_REPO, cache_dir=tmp_path))


def test_unreachable_hub_error_names_the_bundled_model(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ConnectionError, match=r"unreachable.*'bundled'"):
        LoopedTransformer.from_pretrained(PUBLISHED_REPO)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtype_and_device_map_are_applied(authors_repo, dtype):
    model = LoopedTransformer.from_pretrained(authors_repo, dtype=dtype, device_map="cpu")
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert model(build_batch(model, 1)[0], loops=1).logits.dtype == dtype


def test_loaded_tensors_match_the_file_and_the_rotary_table_its_formula(tmp_path):
    LoopedTransformer.from_checkpoint(DATA / "model.pt").save_pretrained(tmp_path)
    for model in (LoopedTransformer.from_checkpoint(DATA / "model.pt"), AutoModel.from_pretrained(tmp_path)):
        torch.testing.assert_close(model.state_dict(), torch.load(DATA / "model.pt"), atol=0, rtol=0)
        assert model.lm_head.weight is model.wte.weight
        assert not list(model.buffers())
    angles = torch.arange(97.0)[:, None] / 10_000 ** (torch.arange(16) / 16)
    table = compute_rotary_table(torch.arange(97), 256, 8, torch.float32)
    torch.testing.assert_close(table[:, :16], torch.stack([angles.cos(), angles.sin()], -1))


CORRUPTIONS = {
    "missing: ln_f.bias": lambda weights: weights.pop("ln_f.bias"),
    "unexpected: stray": lambda weights: weights.update(stray=torch.ones(1)),
    r"mismatched: ln_f.bias is \(3,\)": lambda weights: weights.update({"ln_f.bias": torch.ones(3)}),
    "wte.weight": lambda weights: weights.pop("wte.weight"),
    "lm_head.weight differs": lambda weights: weights.update({"lm_head.weight": weights["wte.weight"] + 1}),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_invalid_tensor_raises(tmp_path, name, message):
    build_tiny_model().save_pretrained(tmp_path)
    weights = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    CORRUPTIONS[message](weights)
    (torch.save if name == "model.pt" else save_file)(weights, tmp_path / name)
    with pytest.raises(UserError, match=message):
        LoopedTransformer.from_pretrained(tmp_path, num_attention_heads=2, num_unknowns=2)


def test_training_state_is_rejected_before_download(hub, authors_repo, tmp_path):
    hub.publish(PUBLISHED_REPO, authors_repo)
    state = "checkpoints/pk8_b1024/train_state_156000.pt"
    with pytest.raises(UserError, match=r"train_state_156000\.pt contains the optimizer"):
        LoopedTransformer.from_pretrained(PUBLISHED_REPO, checkpoint=state)
    assert hub.downloads == []
    with pytest.raises(UserError, match="training state"):
        LoopedTransformer.from_checkpoint(shutil.copy(authors_repo / state, tmp_path / "renamed.pt"))


def test_checkpoint_with_objects_is_not_unpickled(tmp_path):
    torch.save({"wte.weight": LoopedTransformerConfig()}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="plain tensors"):
        LoopedTransformer.from_checkpoint(tmp_path / "model.pt")


def test_unpublished_shapes_require_the_head_count_and_system_size(tmp_path):
    model = build_tiny_model(intermediate_size=24)
    torch.save(model.state_dict(), tmp_path / "small.pt")
    loaded = LoopedTransformer.from_checkpoint(tmp_path / "small.pt", num_attention_heads=2, num_unknowns=2)
    input_ids, _, initial_state = build_batch(model)
    assert torch.equal(
        *(candidate(input_ids, loops=2, initial_state=initial_state).logits for candidate in (model, loaded))
    )
    for known, unknown in itertools.permutations(["num_attention_heads", "num_unknowns"]):
        with pytest.raises(UserError, match=f"does not record {unknown}, .*--{unknown}"):
            LoopedTransformer.from_checkpoint(tmp_path / "small.pt", **{known: 2})


def test_weights_without_a_config_do_not_get_the_default_config(tmp_path):
    build_tiny_model().save_pretrained(tmp_path)
    assert LoopedTransformer.from_checkpoint(tmp_path / "model.safetensors").config.num_attention_heads == 2
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        LoopedTransformer.from_pretrained(tmp_path)


def test_model_of_format_1_reproduces_its_outputs_and_a_newer_format_is_rejected(tmp_path):
    directory, saved = (
        shutil.copytree(DATA / "model_v1", tmp_path / "model"),
        load_file(DATA / "model_v1_outputs.safetensors"),
    )
    logits = saved.pop("logits")
    torch.testing.assert_close(AutoModel.from_pretrained(directory)(**saved).logits, logits)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(UserError, match="format 2"):
        LoopedTransformer.from_pretrained(directory)


def test_remote_code_loads_solves_and_saves_without_the_package(hub, authors_repo, linsys, run_python):
    hub.publish(PUBLISHED_REPO, authors_repo)
    assert linsys("convert", PUBLISHED_REPO, "converted", "--checkpoint", OLD_FILE, "--push_to_hub", "me/gf3")[0] == 0
    assert_logits_match_authors(AutoModel.from_pretrained("converted"))
    assert hub.repos["me/gf3"].private
    code = [text for name, text in hub.repos["me/gf3"].files.items() if name.endswith(".py")]
    assert len(code) == 1
    assert not any(b"huggingface_hub" in text for text in code)
    code = f"""
        import torch
        from safetensors.torch import load_file
        from transformers import AutoModel

        expected = load_file({str(DATA / "expected_logits.safetensors")!r})
        initial_state = torch.nn.functional.pad(expected["initial_slots"], (0, 0, 89, 0))
        for source, target in [("me/gf3", "again"), ("again", "third")]:
            model = AutoModel.from_pretrained(source, trust_remote_code=True)
            assert type(model).__module__.startswith("transformers_modules")
            logits = model(expected["input_ids"], initial_state=initial_state).logits[:, -8:]
            print((logits - expected["slot_logits_16"]).abs().max().item())
            model.save_pretrained(target)
        assert model.solve(torch.eye(8), [1] * 8, max_loops=2).exact.tolist() == [1] * 8
        rows = "; ".join(" ".join(map(str, [*row, 2])) for row in torch.eye(8).int().tolist())
        assert model.solve(rows, max_loops=2).exact.tolist() == [2] * 8
    """
    errors = run_python(code, without=["linsys_hf", "kuramoto_hf", "peft", "accelerate", "matplotlib"]).split()
    assert [float(error) < 1e-4 for error in errors] == [True, True]
    assert_logits_match_authors(LoopedTransformer.from_pretrained("third"))


def test_push_uploads_a_card_and_keeps_an_edited_one(hub):
    model = build_tiny_model(provenance="run\n# <script>`x`")
    model.push_to_hub("me/tiny")
    repo = hub.repos["me/tiny"]
    card = ModelCard(repo.files["README.md"].decode())
    assert "looped-transformer" in card.data.tags
    assert 'from_pretrained("me/tiny"' in card.text
    assert [line for line in card.text.splitlines() if "script" in line] == ['    "run\\n# <script>`x`"']
    repo.commit(repo.files | {"README.md": b"user text"})
    model.push_to_hub("me/tiny")
    assert ModelCard(repo.files["README.md"].decode()).text.strip() == "user text"


def test_save_keeps_user_files_and_deletes_old_weights(tmp_path):
    (tmp_path / "README.md").write_text("user text")
    (tmp_path / "solving.py").write_text("user text")
    build_tiny_model().save_pretrained(tmp_path)
    build_tiny_model(modulus=5).save_pretrained(tmp_path, max_shard_size=4000)
    assert not (tmp_path / "model.safetensors").exists()
    assert LoopedTransformer.from_pretrained(tmp_path).config.modulus == 5
    assert ModelCard.load(tmp_path / "README.md").text.strip() == (tmp_path / "solving.py").read_text() == "user text"


def test_unedited_card_is_regenerated(tmp_path):
    for modulus in (3, 5):
        build_tiny_model(modulus=modulus).save_pretrained(tmp_path)
    assert "GF(5)" in (tmp_path / "README.md").read_text()


def test_failed_save_keeps_the_old_model(tmp_path, monkeypatch):
    build_tiny_model().save_pretrained(tmp_path)
    monkeypatch.setattr("linsys_hf.modeling.pretrained.bundle_modules", lambda module: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        build_tiny_model(modulus=5).save_pretrained(tmp_path)
    assert LoopedTransformer.from_pretrained(tmp_path).config.modulus == 3


def test_convert_rejects_a_public_repo_and_another_models_repo(hub, authors_repo, linsys):
    create_repo("me/open", private=False)
    hub.publish("me/other", authors_repo)
    for flags, message in [(["me/open"], "is public"), (["me/other", "--public"], "another kind of model")]:
        status, _, errors = linsys("convert", "bundled", "--push_to_hub", *flags)
        assert (status, message in errors) == (1, True)
        assert "model.safetensors" not in hub.repos[flags[0]].files
    assert linsys("convert", "bundled", "--push_to_hub", "me/open", "--public")[0] == 0
    assert LoopedTransformer.from_pretrained("me/open").config.num_unknowns == 3


def test_name_or_path_identifies_the_weights_or_is_empty(hub, authors_repo):
    hub.publish(PUBLISHED_REPO, authors_repo)
    for source, checkpoint, name in [
        (PUBLISHED_REPO, None, PUBLISHED_REPO),
        (authors_repo, None, str(authors_repo)),
        (DATA / "run_v1", "checkpoint-2", str(DATA / "run_v1" / "checkpoint-2")),
        (PUBLISHED_REPO, OLD_FILE, ""),
        (authors_repo / "model.pt", None, ""),
    ]:
        model = LoopedTransformer.from_pretrained(source, checkpoint=checkpoint)
        assert model.name_or_path == model.config.name_or_path == name
        assert str(authors_repo) not in model.config.to_json_string()


@pytest.mark.filterwarnings("error")
def test_state_dict_uses_a_matching_config_and_warns_without_one(tmp_path):
    model = LoopedTransformer(LoopedTransformerConfig(num_attention_heads=4, step_size=0.5))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.warns(UserWarning, match="num_attention_heads"):
        LoopedTransformer.from_checkpoint(tmp_path / "model.pt")
    model.config.save_pretrained(tmp_path)
    config = LoopedTransformer.from_checkpoint(tmp_path / "model.pt", num_unknowns=5).config
    assert (config.num_attention_heads, config.step_size, config.num_unknowns) == (4, 0.5, 5)
    build_tiny_model().config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="num_attention_heads"):
        LoopedTransformer.from_checkpoint(tmp_path / "model.pt")
