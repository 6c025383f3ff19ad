"""Runs the snippets of the current manual, and of released ones, against a loopback hub with tiny models."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from kuramoto_hf import cli
from linsys_hf import LoopedTransformer
from linsys_hf.cli import parse_command_line
from tests.conftest import ROOT
from tests.kuramoto import tiny
from tests.kuramoto.fixtures import models, private_datasets_cache  # noqa: F401
from tests.linsys.conftest import authors_repo  # noqa: F401

FILES = [ROOT / "README.md", ROOT / "linsys_hf" / "bundled" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CURRENT_PAGES = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in FILES}
RELEASED_PAGES = {
    f"{file.stem} {name}": text
    for file in sorted((ROOT / "tests" / "manuals").glob("*.md"))
    for name, text in re.findall(r"(?ms)^## (\S+)$(.*?)(?=^## |\Z)", file.read_text("utf-8"))
}
PAGES = CURRENT_PAGES | RELEASED_PAGES
CAUSAL_MODELS = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SHORT_RUN_FLAGS = {"finetune": "--max_steps 6", "compare": "--max_steps 3 --trials 1 --seeds 1"}


def find_snippets(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)


def find_commands(texts):
    script = "\n".join(snippet for text in texts for snippet in find_snippets(text, "sh"))
    commands = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [command for command in commands if len(command) > 1]


# Pages whose code is equal run once.
PYTHON_PAGES = list(
    {code: name for name in PAGES if (code := "\n".join(find_snippets(PAGES[name], "python")))}.values()
)
TRAINING_PAGES = [name for name in PYTHON_PAGES if name.endswith("together.md")]


@pytest.fixture
def published_models(hub, authors_repo, models, tmp_path, monkeypatch):  # noqa: F811
    tiny.build_causal_lm(num_hidden_layers=8).save_pretrained(tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(tmp_path / "base")
    for name in CAUSAL_MODELS:
        hub.publish(name, tmp_path / "base")
    hub.publish("sentence-transformers/all-MiniLM-L6-v2", models / "bert")
    hub.publish("GilpinLab/linsys-gf3", authors_repo)
    monkeypatch.chdir(tmp_path)


def run_page(page):
    namespace = {}
    exec(compile("\n".join(find_snippets(PAGES[page], "python")), page, "exec"), namespace)
    return namespace


@torch.no_grad()
def assert_blocks_affect_the_output(model):
    ids = torch.tensor([[10, 20, 30]])
    before = model.eval()(input_ids=ids)[0]
    weights = [weight for name, weight in model.named_parameters() if re.search(r"kuramoto.*\.out\.weight", name)]
    for weight in weights:
        weight.normal_()
    after = model(input_ids=ids)[0]
    assert before.isfinite().all()
    assert not torch.allclose(after, before)


@pytest.mark.parametrize("page", [name for name in PYTHON_PAGES if name not in TRAINING_PAGES])
def test_python_snippets_produce_a_working_model(published_models, page):
    model = run_page(page)["model"]
    if isinstance(model, LoopedTransformer):
        assert model.solve([[1, 1, 0], [0, 1, 2], [1, 2, 1]], [0, 2, 2]).correct
    else:
        assert_blocks_affect_the_output(model)


@pytest.mark.slow
@pytest.mark.parametrize("page", TRAINING_PAGES)
def test_blocks_adapt_the_bundled_model_to_another_field(published_models, tmp_path, page):
    namespace = run_page(page)
    assert namespace["accuracy_before"] < 0.2
    assert namespace["accuracy_after"] > 0.4
    assert (namespace["field_before"].answers != namespace["field_after"].answers).any()
    assert (tmp_path / "together.png").stat().st_size > 0


def test_commands_have_valid_flags_and_scripts_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subcommands = set()
    for program, *argv in find_commands(PAGES.values()):
        if program == "linsys":
            parse_command_line(argv)
        elif program == "kuramoto":
            parser = importlib.import_module(f"kuramoto_hf.cli.{argv[0]}").create_parser()
            getattr(parser, "parse_explicit_arguments", parser.parse_args)(argv[1:])
            subcommands.add(argv[0])
        assert all((ROOT / word).is_file() for word in (program, *argv) if word.startswith("scripts/"))
    assert subcommands == set(cli.COMMANDS)


def write_data_files():
    pairs = tiny.make_pair_records()

    def rename_columns(*names):
        return [dict(zip(names, record.values(), strict=True)) for record in pairs]

    turns = (zip(("user", "assistant"), record.values(), strict=True) for record in pairs)
    files = {
        **dict.fromkeys(("pairs.csv", "more.csv", "harder.csv", "test.csv", "new.csv"), pairs),
        **dict.fromkeys(("e2e/train.csv", "e2e/test.csv"), rename_columns("mr", "ref")),
        **dict.fromkeys(("gsm8k/train.jsonl", "gsm8k/test.jsonl"), rename_columns("question", "answer")),
        "banking77/train.csv": tiny.make_classification_records(),
        "chats.jsonl": [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns],
    }
    for name, records in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        tiny.write_records(Path(name), records)


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in RELEASED_PAGES.items() if "\nkuramoto " in text])
def test_kuramoto_commands_of_released_manuals_run(published_models, capsys, page):
    write_data_files()
    # The adapters that a page uses without training them.
    for directory, flags in {
        "my-blocks": "--train_file pairs.csv",
        "my-chat": "--train_file chats.jsonl --chat_template plain",
        "kuramoto-thinking/chains": "--train_file pairs.csv --couple_tokens",
    }.items():
        if f" {directory} " in PAGES[page] and f"--output_dir {directory}" not in PAGES[page]:
            flags += f" --model_name_or_path {CAUSAL_MODELS[0]} --output_dir {directory} --max_steps 6"
            cli.main(["finetune", *flags.split()])
    for program, name, *argv in find_commands([PAGES[page]]):
        if program == "kuramoto":
            shutil.rmtree("kuramoto-comparison", ignore_errors=True)
            capsys.readouterr()
            cli.main([name, *argv, *SHORT_RUN_FLAGS.get(name, "").split()])
            assert capsys.readouterr().out


@pytest.mark.parametrize("page", CURRENT_PAGES)
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CURRENT_PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
