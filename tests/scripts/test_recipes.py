"""Each recipe trains a tiny model, and its saved adapter reproduces the trained outputs."""

import runpy

import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from kuramoto_hf import load_kuramoto
from tests.conftest import ROOT
from tests.kuramoto import tiny
from tests.kuramoto.fixtures import models, private_datasets_cache  # noqa: F401


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    def run(name, model, records, *flags):
        file = tiny.write_records(tmp_path / "rows.jsonl", records)
        test_flags = ["--max_steps", "3", "--per_device_train_batch_size", "4", "--use_cpu", "--disable_tqdm", "true"]
        monkeypatch.setattr(
            "sys.argv", [name, *map(str, [model, file, "--output_dir", tmp_path / "out"]), *test_flags, *flags]
        )
        return runpy.run_path(str(ROOT / "scripts" / "recipes" / f"{name}.py"))

    return run


@torch.no_grad()
def assert_trained_and_saved(model, directory, **inputs):
    trained = model.eval()(**inputs).logits
    with model.disable_adapter():
        assert not torch.allclose(model(**inputs).logits, trained)
    torch.testing.assert_close(load_kuramoto(directory)(**inputs).logits, trained)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_trl_trains_blocks(recipe, models, tmp_path, name):  # noqa: F811
    pytest.importorskip("trl")
    records = tiny.make_pair_records()
    if name == "dpo":
        records = [
            {"prompt": record["prompt"], "chosen": record["completion"], "rejected": "No."} for record in records
        ]
    model = recipe(name, models / "llama", records)["trainer"].model
    assert_trained_and_saved(model, tmp_path / "out", input_ids=torch.arange(4, 12)[None])


def test_sentence_transformers_trains_blocks(recipe, models, tmp_path):  # noqa: F811
    library = pytest.importorskip("sentence_transformers")
    base = transformers.AutoModel.from_pretrained(models / "bert")
    tokenizer = tiny.build_tokenizer("<s> $A </s>")
    tokenizer.pad_token = "</s>"
    for part in base, tokenizer:
        part.save_pretrained(tmp_path / "base")
    records = [{"anchor": record["prompt"], "positive": record["completion"]} for record in tiny.make_pair_records()]
    trained = recipe("embeddings", tmp_path / "base", records)["model"].encode("a red cat")
    before, after = (library.SentenceTransformer(str(tmp_path / name)).encode("a red cat") for name in ("base", "out"))
    assert not np.allclose(before, trained)
    np.testing.assert_allclose(after, trained, atol=1e-6)


def test_whisper_trains_blocks_on_any_sampling_rate(recipe, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    special_tokens = [
        "<|endoftext|>",
        "<|startoftranscript|>",
        "<|en|>",
        "<|translate|>",
        "<|transcribe|>",
        "<|notimestamps|>",
    ]
    vocabulary = {
        token: index for index, token in enumerate(special_tokens + sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=special_tokens[1:])
    tokenizer.pad_token = special_tokens[0]
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        vocab_size=len(vocabulary),
        d_model=16,
        max_source_positions=50,
        decoder_start_token_id=1,
    )
    for part in transformers.WhisperForConditionalGeneration(config), processor:
        part.save_pretrained(tmp_path / "base")
    for rate in 8000, 44100:
        soundfile.write(tmp_path / f"{rate}.wav", np.sin(np.arange(rate // 2) * 2000 / rate) / 2, rate)
    records = [{"file_name": "8000.wav", "text": "a"}, {"file_name": "44100.wav", "text": "a tone"}]
    names = recipe("whisper", tmp_path / "base", records, "--language", "en")
    batch = names["collate"](records)
    assert batch["labels"][0].tolist() == [2, 4, 5, vocabulary["a"], 0, *[-100] * 5]
    assert len(set(batch["input_features"][:, :, 20].argmax(1).tolist())) == 1
    assert_trained_and_saved(names["model"], tmp_path / "out", **batch)
