"""Tiny models, and adapters with non-zero weights."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, BertConfig, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from kuramoto_hf import inject_kuramoto

IDS = torch.tensor([[3, 9, 4, 17, 8, 5], [7, 2, 11, 6, 30, 12]])
SMALL = {"H": 4, "groups": 2, "gain": 1.0}
_SIZES = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
CONFIGS = {
    "llama": lambda **overrides: LlamaConfig(**{**_SIZES, "intermediate_size": 24, "pad_token_id": 0, **overrides}),
    "gpt2": lambda **overrides: GPT2Config(
        **{**_SIZES, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0, **overrides}
    ),
    "bert": lambda **overrides: BertConfig(**{**_SIZES, "intermediate_size": 24, **overrides}),
}


def build_model(family="llama", auto_class=AutoModelForCausalLM, seed=0, **overrides):
    torch.manual_seed(seed)
    return auto_class.from_config(CONFIGS[family](**overrides)).eval()


def build_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{index:02}": index for index in range(40)}, unk_token="w01"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w00", unk_token="w01", eos_token="w02")


def perturb(model, seed=1, size=0.3):
    """Simulate training: add noise to every trainable parameter."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def build_trained_model(base=None, layers=(1, 2), **settings):
    return perturb(
        inject_kuramoto(build_model() if base is None else base, layers, **{**SMALL, **settings}), size=1.0
    ).eval()


def compute_logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def take_snapshot(model):
    """Return everything that injection or loading could change."""
    return (
        {key: value.tolist() for key, value in model.state_dict().items()},
        [parameter.requires_grad for parameter in model.parameters()],
        [(path, type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for path, m in model.named_modules()],
        sorted(vars(model)),
    )
