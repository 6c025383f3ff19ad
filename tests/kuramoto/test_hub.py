import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertweetTokenizer,
    pipeline,
)

from kuramoto_hf import load_kuramoto
from kuramoto_hf.hub import push_folder
from kuramoto_hf.storage.card import CardDetails, add_card, escape_markdown, to_code_block
from kuramoto_hf.storage.checkpoint import read_checkpoint
from kuramoto_hf.storage.files import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME
from linsys_hf import basin, task
from tests.kuramoto.models import IDS, build_model, build_tokenizer, build_trained_model, compute_logits, perturb

BASE, REPO = "tester/base", "tester/blocks"


@pytest.fixture
def model(hub, base_directory):
    hub.publish(BASE, base_directory)
    return build_trained_model(AutoModelForCausalLM.from_pretrained(BASE))


def test_pushed_repo_loads_with_every_loader(model):
    model.push_to_hub(REPO)
    for loaded in (
        load_kuramoto(REPO),
        PeftModel.from_pretrained(build_model(), REPO),
        AutoModelForCausalLM.from_pretrained(REPO),
        AutoModelForCausalLM.from_pretrained(REPO, trust_remote_code=True),
        pipeline("text-generation", REPO).model,
    ):
        assert torch.equal(compute_logits(loaded), compute_logits(model))
    assert (
        AutoModelForCausalLM.from_pretrained(REPO, attn_implementation="eager").config._attn_implementation == "eager"
    )
    with pytest.raises(ValueError, match="Load it with AutoModelForCausalLM"):
        AutoModelForSequenceClassification.from_pretrained(REPO)


@pytest.mark.parametrize("without", [["kuramoto_hf", "linsys_hf"], ["kuramoto_hf", "linsys_hf", "peft", "accelerate"]])
def test_remote_code_loads_and_saves_without_this_package_and_warns_once(model, run_python, without, tmp_path):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(BASE), couple_tokens="peft" in without)
    model.generation_config.eos_token_id = [2, 7]
    model.push_to_hub(REPO)
    classifier = build_trained_model(
        AutoModelForSequenceClassification.from_pretrained(BASE, id2label=dict(enumerate("abc")))
    )
    classifier.push_to_hub("tester/labels")
    code = f"""
        import logging, pytest, torch
        from transformers import AutoModel, AutoModelForCausalLM as Auto, pipeline
        messages = []
        logging.getLogger("transformers").handlers[0].addFilter(lambda record: messages.append(record.getMessage()))
        first = Auto.from_pretrained({REPO!r}, trust_remote_code=True)
        first.save_pretrained("again")
        second = Auto.from_pretrained("again", trust_remote_code=True)
        with pytest.raises(ValueError, match="does not upload"):
            second.push_to_hub("tester/again")
        pipe = pipeline("text-generation", {REPO!r}, trust_remote_code=True)
        assert len(messages) == 1 and "kuramoto_remote.py" in messages[0], messages
        assert pipe("w03 w09", max_new_tokens=2)[0]["generated_text"].startswith("w03 w09")
        assert [m.generation_config.eos_token_id for m in (first, second, pipe.model)] == [[2, 7]] * 3
        classify = pipeline("text-classification", "tester/labels", trust_remote_code=True)
        assert classify("w03")[0]["label"] in "abc"
        classify.model.save_pretrained("labels")
        headless = [AutoModel.from_pretrained(repo, trust_remote_code=True) for repo in ({REPO!r}, "tester/labels")]
        headless[1].save_pretrained("headless")
        ids = torch.tensor({IDS.tolist()})
        print([m(ids)[0].tolist() for m in (first, second, pipe.model, classify.model, *headless)])
    """
    hidden = [entry.get_base_model().model(IDS)[0] for entry in (model, classifier)]
    for actual, expected in zip(
        json.loads(run_python(code, without)),
        [*[compute_logits(model)] * 3, compute_logits(classifier), *hidden],
        strict=True,
    ):
        torch.testing.assert_close(torch.tensor(actual), expected)
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "again")), compute_logits(model))
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "labels")), compute_logits(classifier))
    assert torch.equal(load_kuramoto(tmp_path / "headless")(IDS)[0], hidden[1])


def test_base_commit_is_independent_of_adapter_revision(model, hub, base_directory):
    first = hub.repos[BASE].head
    pushed = model.push_to_hub(REPO).oid
    build_model(seed=1).save_pretrained(base_directory)
    second = hub.publish(BASE, base_directory)
    newer = build_trained_model(AutoModelForCausalLM.from_pretrained(BASE))
    newer.push_to_hub(REPO)
    older = build_trained_model(AutoModelForCausalLM.from_pretrained(BASE, revision=first))
    assert [m.peft_config["default"].revision for m in (model, newer, older)] == [first, second, first]
    assert torch.equal(compute_logits(load_kuramoto(REPO)), compute_logits(newer))
    assert torch.equal(compute_logits(load_kuramoto(REPO, revision=pushed)), compute_logits(model))
    assert torch.equal(
        compute_logits(AutoModelForCausalLM.from_pretrained(REPO, revision=pushed)), compute_logits(model)
    )


def test_adapter_without_tokenizer_uses_the_recorded_base_commit(model, hub, base_directory, tmp_path):
    model.save_pretrained(saved := str(tmp_path / "blocks"))
    changed = AutoTokenizer.from_pretrained(base_directory)
    vocab_size = len(changed)
    changed.add_tokens(["later"])
    changed.save_pretrained(base_directory)
    hub.publish(BASE, base_directory)
    push_folder(saved, REPO)
    assert len(AutoTokenizer.from_pretrained(REPO)) == vocab_size


def test_push_uploads_no_private_file_token_or_path(hub, base_directory, tmp_path):
    model, directory = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory)), tmp_path / "run"
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(base_directory).save_pretrained(directory)
    for name in ("training_args.bin", "train.csv", "vocab_notes.txt", "secret.py"):
        (directory / name).write_text("private words")
    push_folder(directory, REPO, private=True, token="hf_loopback_secret")
    repo = hub.repos[REPO]
    assert repo.private
    assert {name for name in repo.files if not name.startswith("kuramoto_")} == {
        *("README.md", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("adapter/adapter_config.json", "adapter/adapter_model.safetensors"),
    }
    for secret in ("private words", "hf_loopback_secret", str(tmp_path)):
        assert [name for name, data in repo.files.items() if secret.encode() in data] == []
    assert torch.equal(compute_logits(load_kuramoto(REPO, build_model())), compute_logits(model))


def test_base_model_argument_names_a_local_base(model, base_directory):
    local = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory))
    local.push_to_hub(REPO, base_model=BASE)
    assert torch.equal(compute_logits(load_kuramoto(REPO)), compute_logits(local))


def test_push_rejects_a_public_repo_when_private_and_a_full_model_repo(model, hub):
    model.push_to_hub(REPO)
    heads = {name: repo.head for name, repo in hub.repos.items()}
    with pytest.raises(ValueError, match="is public"):
        model.push_to_hub(REPO, private=True)
    with pytest.raises(ValueError, match="another kind of model"):
        model.get_base_model().push_to_hub(BASE)
    assert {name: repo.head for name, repo in hub.repos.items()} == heads


def test_added_tokens_require_their_tokenizer(model):
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["brand-new"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(ValueError, match="processing_class"):
        model.push_to_hub(REPO)
    model.push_to_hub(REPO, processing_class=tokenizer)
    ids = AutoTokenizer.from_pretrained(REPO)("w03 brand-new", return_tensors="pt").input_ids
    assert ids.tolist() == [[3, 40]]
    assert torch.equal(compute_logits(load_kuramoto(REPO), ids), compute_logits(model, ids))


def test_directory_uploaded_verbatim_loads_and_is_replaced_by_a_push(model, hub, tmp_path):
    model.save_pretrained(tmp_path / "blocks")
    hub.publish(REPO, tmp_path / "blocks")
    assert torch.equal(compute_logits(AutoModelForCausalLM.from_pretrained(REPO)), compute_logits(model))
    later = build_trained_model(AutoModelForCausalLM.from_pretrained(BASE), [0])
    later.push_to_hub(REPO)
    assert torch.equal(compute_logits(load_kuramoto(REPO)), compute_logits(later))


def test_second_push_removes_files_of_the_first(model, hub, base_directory, tmp_path):
    chat_tokenizer = build_tokenizer()
    chat_tokenizer.chat_template = "old"
    model.push_to_hub(REPO, processing_class=chat_tokenizer)
    model.push_to_hub(REPO)
    assert AutoTokenizer.from_pretrained(REPO).chat_template is None

    other = build_tokenizer()
    other.pad_token = "w05"
    other.save_pretrained(base_directory)
    hub.publish("tester/other", base_directory)
    build_trained_model(AutoModelForCausalLM.from_pretrained("tester/other")).push_to_hub(REPO)
    assert AutoTokenizer.from_pretrained(REPO).pad_token == "w05"
    assert BASE not in hub.repos[REPO].files["README.md"].decode()


@pytest.fixture
def bpe_tokenizer(tmp_path):
    """Its merges are in bpe.codes, which is not one of the usual tokenizer file names."""
    (tmp_path / "vocab.txt").write_text("low 9\nlo@@ 8\nw 7\nl@@ 6\no@@ 5\n")
    (tmp_path / "bpe.codes").write_text("l o 9\nlo w</w> 8\n")
    return BertweetTokenizer(str(tmp_path / "vocab.txt"), str(tmp_path / "bpe.codes"))


@pytest.mark.parametrize("source", ["processing_class", "directory", "loaded_adapter", "base"])
def test_push_uploads_every_file_of_the_tokenizer(model, hub, bpe_tokenizer, tmp_path, source):
    directory = tmp_path / "saved"
    for part in (build_model() if source == "base" else model, bpe_tokenizer):
        part.save_pretrained(directory)
    (directory / "notes.codes").write_text("private")
    if source != "processing_class":  # This class does not save its merges exactly, so the original must be copied.
        shutil.copy(tmp_path / "bpe.codes", directory)
    if source == "processing_class":
        model.push_to_hub(REPO, processing_class=bpe_tokenizer)
    elif source == "directory":
        push_folder(directory, REPO)
    elif source == "loaded_adapter":
        load_kuramoto(directory).push_to_hub(REPO)
    else:
        hub.publish("tester/bpe", directory)
        build_trained_model(AutoModelForCausalLM.from_pretrained("tester/bpe")).push_to_hub(REPO)
    assert hub.repos[REPO].files["bpe.codes"] == (directory / "bpe.codes").read_bytes()
    uploaded, saved = (AutoTokenizer.from_pretrained(name)("low lo").input_ids for name in (REPO, directory))
    assert uploaded == saved
    assert "notes.codes" not in hub.repos[REPO].files
    model.push_to_hub(REPO)
    assert "bpe.codes" not in hub.repos[REPO].files


def test_tokenizer_class_is_recorded_when_the_base_leaves_it_to_its_model_type(hub, tmp_path):
    build_model("gpt2").save_pretrained(tmp_path / "gpt2")
    (tmp_path / "gpt2/vocab.json").write_text('{"a": 0, "<|endoftext|>": 1, "aa": 2}')
    (tmp_path / "gpt2/merges.txt").write_text("#version: 0.2\na a\n")
    hub.publish(BASE, tmp_path / "gpt2")
    build_trained_model(AutoModelForCausalLM.from_pretrained(BASE)).push_to_hub(REPO)
    tokenizer = AutoTokenizer.from_pretrained(REPO)
    assert (tokenizer("aaa").input_ids, tokenizer.eos_token_id) == ([2, 0], 1)


CUSTOM_TOKENIZER = """
from transformers import PreTrainedTokenizerFast
class OwnTokenizerFast(PreTrainedTokenizerFast):
    pass
"""


def test_tokenizer_with_custom_code_is_uploaded_with_it_once_trusted(model, hub, tmp_path, private_modules_cache):
    directory = tmp_path / "saved"
    for part in (model, build_tokenizer()):
        part.save_pretrained(directory)
    config = json.loads((directory / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "OwnTokenizerFast", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizerFast"]}}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "own.py").write_text(CUSTOM_TOKENIZER)
    (directory / "secret.py").write_text("")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        push_folder(directory, REPO)
    push_folder(directory, REPO, trust_remote_code=True)
    assert [name for name in hub.repos[REPO].files if name.endswith(".py")] == ["kuramoto_remote.py", "own.py"]


def test_auto_config_has_the_base_sizes_and_its_edits_reach_the_model(model):
    model.push_to_hub(REPO)
    config = AutoConfig.from_pretrained(REPO)
    assert (config.hidden_size, config.num_hidden_layers, config.get_text_config().vocab_size) == (16, 4, 40)
    assert (config.model_type, config.architectures) == ("kuramoto", None)
    assert config.get_changed_attributes() == {}
    config.attention_dropout = 0.25
    assert AutoModelForCausalLM.from_pretrained(REPO, config=config).config.attention_dropout == 0.25


def test_auto_config_resolves_attribute_aliases_of_the_base(tmp_path):
    build_trained_model(build_model("gpt2")).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.hidden_size, config.n_embd, config.max_position_embeddings) == (16, 16, 1024)


def test_separately_pushed_tokenizer_is_kept(model):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "mine"
    tokenizer.push_to_hub(REPO)
    for _ in range(2):
        model.push_to_hub(REPO)
        assert AutoTokenizer.from_pretrained(REPO).chat_template == "mine"


def test_base_cache_dir_and_subfolder_are_recorded(model, hub, base_directory, tmp_path):
    build_model(seed=1).save_pretrained(base_directory)
    build_model(seed=2).save_pretrained(base_directory / "inner")
    newer = hub.publish(BASE, base_directory)
    for options in ({"cache_dir": tmp_path / "cache"}, {"subfolder": "inner"}):
        model = build_trained_model(AutoModelForCausalLM.from_pretrained(BASE, **options))
        assert model.peft_config["default"].revision == newer
        model.push_to_hub(REPO)
        assert all("kuramoto" in key for key in read_checkpoint(REPO).tensors)
        assert torch.equal(compute_logits(load_kuramoto(REPO)), compute_logits(model))


def test_commit_is_inferred_for_a_base_loaded_before_the_import(model, hub, base_directory):
    first = hub.repos[BASE].head
    build_model(seed=1).save_pretrained(base_directory)
    second = hub.publish(BASE, base_directory)
    bases = [AutoModelForCausalLM.from_pretrained(BASE, revision=commit) for commit in (None, first, first)]
    perturb(bases[2])
    for base in bases:
        del base.kuramoto_state
    assert [build_trained_model(base).peft_config["default"].revision for base in bases] == [second, first, None]


@pytest.mark.parametrize("path", [r"C:\Users\ann\llama", "C:/Users/ann", r"\\Users\ann", "/Users/ann"])
def test_local_paths_of_any_platform_are_not_uploaded(model, hub, tmp_path, path):
    model.peft_config["default"].base_model_name_or_path = path
    model.save_pretrained(tmp_path / "blocks")
    push_folder(tmp_path / "blocks", REPO)
    assert [name for name, data in hub.repos[REPO].files.items() if b"Users" in data] == []


def test_loading_downloads_no_checkpoint_and_then_works_offline(model, hub, tmp_path, monkeypatch):
    for subfolder in ("", "checkpoint-5", "last-checkpoint"):
        model.save_pretrained(tmp_path / "run" / subfolder)
    hub.publish(REPO, tmp_path / "run")
    load_kuramoto(REPO)
    assert sorted(name for repo, name in hub.downloads if repo == REPO) == [ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(compute_logits(load_kuramoto(REPO)), compute_logits(model))


def test_card_contains_task_labels_metrics_and_a_runnable_snippet(model, hub, tmp_path):
    labels = {0: "<b>no", 1: "yes | maybe"}
    model = build_trained_model(AutoModelForSequenceClassification.from_pretrained(BASE, id2label=labels))
    model.save_pretrained(tmp_path / "blocks")
    snippet = "from transformers import pipeline\n\nmodel = pipeline('text-classification', REPO).model"
    add_card(tmp_path / "blocks", CardDetails(metrics={"accuracy": 0.75}, dataset="tester/rows", snippet=snippet))
    push_folder(tmp_path / "blocks", REPO)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.datasets) == ("text-classification", ["tester/rows"])
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("accuracy", 0.75)]
    assert "&lt;b&gt;no, yes | maybe" in MarkdownIt().render(card.text)
    exec([token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"][-1], scope := {})
    assert torch.equal(compute_logits(scope["model"]), compute_logits(model))


def test_adapter_for_the_published_looped_model_round_trips(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    file = shutil.copy(Path(__file__).parents[1] / "linsys/data/model.pt", tmp_path / "repo")
    commit = hub.publish("GilpinLab/linsys-gf3", tmp_path / "repo")
    A, b, _ = task.sample_batch(np.random.default_rng(0), 2, n=3, p=3)

    def compute_outputs(model):
        torch.manual_seed(0)
        return model(torch.from_numpy(task.encode(A, b, p=3)), loops=2).logits

    model = build_trained_model(basin.load(), None)
    assert model.peft_config["default"].revision == commit
    model.push_to_hub(REPO)
    assert torch.equal(compute_outputs(load_kuramoto(REPO)), compute_outputs(model))

    model = build_trained_model(basin.load(file), None)
    assert model.peft_config["default"].base_model_name_or_path is None
    model.push_to_hub(REPO)
    assert torch.equal(compute_outputs(load_kuramoto(REPO, basin.load(file))), compute_outputs(model))


def test_card_snippets_load_the_adapter(model, hub):
    model.push_to_hub(REPO)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert card.data.base_model == BASE
    snippets = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet, scope := {})
        assert torch.equal(compute_logits(scope["model"]), compute_logits(model))


REMOTE_BASE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own-llama"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_base_with_remote_code_requires_trust_remote_code(hub, base_directory, run_python):
    config = json.loads((base_directory / "config.json").read_text())
    config.update(
        model_type="own-llama", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    (base_directory / "config.json").write_text(json.dumps(config))
    (base_directory / "own.py").write_text(REMOTE_BASE)
    hub.publish(BASE, base_directory)
    code = f"""
        import pytest, torch
        from transformers import AutoModelForCausalLM
        from kuramoto_hf import load_kuramoto
        from tests.kuramoto.models import build_trained_model, compute_logits
        model = build_trained_model(AutoModelForCausalLM.from_pretrained({BASE!r}, trust_remote_code=True))
        model.push_to_hub({REPO!r})
        with pytest.raises(ValueError, match="trust_remote_code"):
            load_kuramoto({REPO!r})
        loaded = load_kuramoto({REPO!r}, trust_remote_code=True)
        print(type(loaded.get_base_model()).__name__, torch.equal(compute_logits(loaded), compute_logits(model)))
    """
    assert run_python(code).split()[-2:] == ["OwnModel", "True"]


@given(st.lists(st.sampled_from([*"\\`*_[]()<>#|!&~\n a", "```", "<b>", "&amp;", "http://x.y"])).map("".join))
def test_user_text_is_escaped_in_a_card(value):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(f"| h |\n| - |\n| x {escape_markdown(value)} |")
    cell = [token for token in tokens if token.type == "inline"][1]
    assert [(child.type, child.content) for child in cell.children] == [("text", " ".join(["x", *value.split()]))]
    assert [token.type for token in parser.parse(to_code_block(value))] == ["fence"]
