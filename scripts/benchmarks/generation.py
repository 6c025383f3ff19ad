"""Generation with the default blocks, against the base model and unmerged LoRA."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from models import MODEL_SIZES, add_lora, build_random_model
from timing import DEVICE, Row, compare_calls

from kuramoto_hf import inject_kuramoto

PROMPT_LENGTH, NEW_TOKEN_COUNT = 8, 24


def generate_rows() -> Iterator[Row]:
    for size in MODEL_SIZES:
        base = build_random_model(size).eval()
        # The three models share the base's weights, so that memory placement does not favour any of them.
        weights = {id(weight): weight for weight in base.parameters()}
        models = [add(copy.deepcopy(base, dict(weights))).eval() for add in (inject_kuramoto, add_lora)]
        for model in models:
            model.requires_grad_(False)  # As when an adapter is loaded for inference.
        for batch_size in 1, 8:
            prompt = torch.arange(100, 100 + PROMPT_LENGTH * batch_size, device=DEVICE).view(batch_size, -1)
            options = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT, "pad_token_id": 0}
            inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
            with_blocks, with_lora, with_base = (
                partial(each.generate, **inputs, **options) for each in (*models, base)
            )
            torch.testing.assert_close(with_blocks(), with_base())
            name = f"generation, {size}, batch {batch_size}, against"
            yield compare_calls(f"{name} the base", with_blocks, with_base, rounds=5 if DEVICE == "cuda" else 9)
            yield compare_calls(f"{name} unmerged LoRA", with_blocks, with_lora, rounds=2 if DEVICE == "cuda" else 5)
