"""Language models of real shapes with random weights, so that the benchmarks download nothing."""

import os
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from timing import DEVICE
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPE_FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
# The shapes of SmolLM2-135M and Llama-3.2-1B, both with SmolLM2's vocabulary. "tiny" is for trying the scripts.
SHAPES = {"135M": (576, 1536, 30, 9, 3), "1B": (2048, 8192, 16, 32, 8), "tiny": (32, 64, 2, 2, 1)}
MODEL_SIZES = os.environ.get("MODEL_SIZES", "135M 1B" if DEVICE == "cuda" else "135M").split()
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def build_random_model(size: str) -> Any:
    config = LlamaConfig(
        **dict(zip(SHAPE_FIELDS, SHAPES[size], strict=True)), vocab_size=49152, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def add_lora(base: Any) -> PeftModel:
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def compile_each_layer(model: Any, dynamic: bool) -> None:
    """Compile each layer with its hooks. The layers share one graph, so this is much quicker than the whole model."""
    run_layer = torch.compile(lambda layer, *args, **kwargs: layer._call_impl(*args, **kwargs), dynamic=dynamic)
    for layer in model.get_decoder().layers:
        layer._compiled_call_impl = run_layer.__get__(layer)
