"""Tiny models, tokenizers and data for the tests of the training program."""

import csv
import json
import string

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<s>", "</s>", "<|start|>", "<|end|>"]
COLOURS = ["red", "green", "blue", "black", "white"]
THINGS = ["cat", "house", "bicycle", "sea", "umbrella", "fox", "lamp", "mountain"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VOCAB_SIZE = 300
# Flags with which a tiny model learns the small tasks below.
TRAINING_FLAGS = {"max_steps": 60, "per_device_train_batch_size": 16, "learning_rate": 2e-3}


def build_tokenizer(template="<s> $A", second_template="$B:1"):
    """One token per byte, so that any text survives a round trip. It has no padding token, like GPT-2's."""
    vocabulary = {
        token: index for index, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(
        single=template, pair=f"{template} {second_template}", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", extra_special_tokens=SPECIAL_TOKENS[2:]
    )


def build_causal_lm(model_type="llama", **settings):
    torch.manual_seed(0)
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
    }
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | defaults | tokens | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_models(root):
    """Save one model per architecture under `root`. The encoders have no task head."""
    torch.manual_seed(0)
    t5 = transformers.T5Config(
        vocab_size=VOCAB_SIZE, d_model=32, d_ff=48, d_kv=16, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    bert = transformers.BertConfig(vocab_size=VOCAB_SIZE, initializer_range=0.2, **SIZES)
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], layer_type="basic")
    pixels = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    for name, model, processor in [
        ("llama", build_causal_lm(), build_tokenizer()),
        ("roomy", build_causal_lm(max_position_embeddings=1024), build_tokenizer()),
        ("gpt2", build_causal_lm("gpt2"), build_tokenizer("$A")),
        ("t5", transformers.T5ForConditionalGeneration(t5), build_tokenizer("$A </s>")),
        ("bert", transformers.BertModel(bert, add_pooling_layer=False), build_tokenizer("<s> $A </s>", "$B:1 </s>:1")),
        ("vit", transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)), pixels),
        ("resnet", transformers.ResNetModel(resnet), pixels),
    ]:
        model.save_pretrained(root / name)
        processor.save_pretrained(root / name)


def make_pair_records():
    """Return 40 records of varying length."""
    return [
        {"prompt": f"{colour} {thing}?", "completion": f"The {thing} is {colour}."}
        for colour in COLOURS
        for thing in THINGS
    ]


def make_classification_records():
    """Return 78 records, sorted by label."""
    return [
        {"text": f"{word} " * (1 + index % 4) + letter, "label": word}
        for word in ("no", "maybe", "yes")
        for index, letter in enumerate(string.ascii_lowercase)
    ]


def make_tagging_records():
    """Each colour and thing is an entity; the last has two words."""
    things = {thing: ["B-THING"] for thing in THINGS[:4]} | {"big lamp": ["B-THING", "I-THING"]}
    return [
        {"tokens": [*prefix, colour, *thing.split()], "ner_tags": ["O"] * len(prefix) + ["B-COLOUR", *tags]}
        for prefix in (["a"], ["see", "the"])
        for colour in COLOURS
        for thing, tags in things.items()
    ]


def make_question_records():
    return [
        {
            "question": "Colour?",
            "context": f"The {thing} is {colour}, they say.",
            "answers": {"text": [colour], "answer_start": [len(thing) + 8]},
        }
        for colour in COLOURS
        for thing in THINGS
    ]


def make_regression_records():
    return [{"text": "+" * plus + letter, "score": plus / 2} for plus in range(11) for letter in "abcd"]


def make_multi_label_records():
    marks = {"?": "question", "!": "shout", "7": "number"}
    texts = [f"{letter}{suffix}" for letter in "abcdef" for suffix in ("", "?", "!", "7", "?!", "7!", "7?")]
    return [{"text": text, "labels": [name for mark, name in marks.items() if mark in text]} for text in texts]


def write_records(path, records):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def write_images(directory, count=12):
    random = np.random.default_rng(count)
    for channel, name in enumerate(COLOURS[:3]):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 90, (20, 20, 3), dtype=np.uint8)
            pixels[..., channel] += 160
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory
