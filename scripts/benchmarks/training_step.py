"""One training step in a plain loop, against LoRA and against the frozen base's own forward and backward passes.

All use the same batch and the model's own loss, so only the adapters differ. On a GPU each also runs compiled.
"""

from collections.abc import Iterator
from typing import Any

import torch
from models import MODEL_SIZES, add_lora, build_random_model, compile_each_layer
from timing import DEVICE, Call, Row, compare_calls, measure_peak_memory, round_significant

from kuramoto_hf import inject_kuramoto

BATCH_SHAPE = (16, 512) if DEVICE == "cuda" else (4, 96)


def build_step(model: Any, backward_only: bool = False) -> Call:
    """With `backward_only`, the model is frozen, and the gradient flows to its embeddings."""
    ids = torch.randint(49152, BATCH_SHAPE, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    if backward_only:
        model.requires_grad_(False).enable_input_require_grads()
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True) if parameters else None

    def run_step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return run_step


def generate_rows() -> Iterator[Row]:
    for size in MODEL_SIZES:
        torch.compiler.reset()
        blocks, lora, base = (build_random_model(size) for _ in range(3))
        weight_bytes = base.get_memory_footprint()
        step, lora_step = build_step(inject_kuramoto(blocks)), build_step(add_lora(lora))
        baselines = {"LoRA": lora_step, "the frozen base": build_step(base, backward_only=True)}
        for mode in ("eager", "compiled") if DEVICE == "cuda" else ("eager",):
            for model in (blocks, lora, base) if mode == "compiled" else ():
                compile_each_layer(model, dynamic=False)
            for label, baseline in baselines.items():
                for _ in range(2):
                    step(), baseline()
                name = f"{size}, {BATCH_SHAPE[0]} x {BATCH_SHAPE[1]} tokens, {mode}, against {label}"
                row = compare_calls(name, step, baseline, rounds=5, calls=3 if DEVICE == "cuda" else 1, warm_up=False)
                if DEVICE == "cuda":
                    peaks = [weight_bytes + measure_peak_memory(call) for call in (step, baseline)]
                    row["peak_memory_ratio"] = round_significant(peaks[0] / peaks[1])
                yield row
