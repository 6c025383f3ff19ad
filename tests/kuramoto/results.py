"""Running the commands in this process, and reading their outputs."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoTokenizer

from kuramoto_hf import load_kuramoto
from kuramoto_hf.cli import evaluate, finetune, predict
from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.predict import predict_sources


def build_argv(**flags):
    """A list becomes several values, and None omits the flag."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in flags.items() if value is not None}
    return [str(item) for name, values in lists.items() for item in (f"--{name}", *values)]


def run_finetune(argv):
    return finetune.main([str(item) for item in argv])


def run_evaluate(adapter, test_file=None, **flags):
    return evaluate.main([str(adapter), *build_argv(test_file=test_file, **flags)])


def predict_file(adapter, input_file, *argv, batch_size=8):
    """Return the `Prediction` of each record."""
    argv = [adapter, "--input_file", input_file, "--batch_size", batch_size, *argv]
    flags = predict.create_parser().parse_explicit_arguments([str(item) for item in argv])
    adapter = SavedAdapter(flags, use_trained_precision=False)
    sources = adapter.open_sources("input_file", verbatim=True)
    return [prediction for _, prediction in predict_sources(adapter, sources, PreprocessingStats())]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def load_weights(directory):
    return load_file(directory / "adapter_model.safetensors")


def get_logged_values(directory, name):
    return [entry[name] for entry in read_json(directory / "trainer_state.json")["log_history"] if name in entry]


def assert_same_weights(directory, expected_directory, atol=0.0):
    assert any(value.abs().max() > 0 for name, value in load_weights(directory).items() if ".out." in name)
    torch.testing.assert_close(load_weights(directory), load_weights(expected_directory), rtol=0, atol=atol)


@torch.no_grad()
def compute_completion_loss(directory, records):
    """Return the mean loss per completion token, computed one record at a time without the training code."""
    model, tokenizer = load_kuramoto(directory), AutoTokenizer.from_pretrained(directory)
    losses = []
    for record in records:
        prompt = tokenizer(record["prompt"] + "\n").input_ids
        ids = torch.tensor(prompt + tokenizer(record["completion"] + "</s>", add_special_tokens=False).input_ids)
        logits = model(input_ids=ids[None]).logits[0]
        losses.append(F.cross_entropy(logits[len(prompt) - 1 : -1], ids[len(prompt) :], reduction="none"))
    return float(torch.cat(losses).mean())
