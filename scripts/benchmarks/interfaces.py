"""Injection, saving and loading against LoRA, and start-up time."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from models import MODEL_SIZES, add_lora, build_random_model
from peft import PeftModel
from timing import DEVICE, Call, Row, compare_calls, measure_call
from transformers import AutoModelForCausalLM

from kuramoto_hf import inject_kuramoto, load_kuramoto
from kuramoto_hf.modeling.hooks import iter_blocks

ROUND_COUNT = 3


def compare_lifecycle(size: str, base: Any) -> Iterator[Row]:
    def bind_new_bases(function: Any) -> Call:
        bases = [copy.deepcopy(base) for _ in range(ROUND_COUNT)]
        return lambda: function(bases.pop())

    compare: Any = partial(compare_calls, rounds=ROUND_COUNT, warm_up=False, against="LoRA")
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as lora_directory:
        model, lora = inject_kuramoto(copy.deepcopy(base)), add_lora(copy.deepcopy(base))
        model.save_pretrained(directory)
        pairs = zip(iter_blocks(model), iter_blocks(load_kuramoto(directory, copy.deepcopy(base))), strict=True)
        for (*_, block), (*_, loaded) in pairs:
            torch.testing.assert_close(block.state_dict(), loaded.state_dict())
        yield compare(f"inject, {size}", bind_new_bases(inject_kuramoto), bind_new_bases(add_lora))
        save_lora = partial(lora.save_pretrained, lora_directory)
        yield compare(f"save, {size}", partial(model.save_pretrained, directory), save_lora)
        load_lora = bind_new_bases(lambda base: PeftModel.from_pretrained(base, lora_directory))
        yield compare(f"load, {size}", bind_new_bases(partial(load_kuramoto, directory)), load_lora)


def build_python_call(code: str, *argv: str) -> Call:
    return partial(subprocess.run, [sys.executable, "-c", code, *argv], capture_output=True)


def generate_rows() -> Iterator[Row]:
    for size in MODEL_SIZES:
        with tempfile.TemporaryDirectory() as directory:
            # The base is read from a checkpoint, as a user's is, so that saving and loading check its weights.
            build_random_model(size).save_pretrained(directory)
            yield from compare_lifecycle(size, AutoModelForCausalLM.from_pretrained(directory).to(DEVICE))
    imports = build_python_call("import kuramoto_hf"), build_python_call("import peft")
    yield compare_calls("import", *imports, rounds=1, against="import peft")
    for flags in "--help", "--lerning_rate 1", "--learning_rate fast":
        command = build_python_call("from kuramoto_hf.cli import main; main()", "finetune", *flags.split())
        yield measure_call(f"kuramoto finetune {flags}", command, rounds=1)
