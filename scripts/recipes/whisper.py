"""Speech recognition with Whisper and Seq2SeqTrainer, using `KuramotoConfig` instead of `LoraConfig`.

python scripts/recipes/whisper.py openai/whisper-tiny clips/metadata.jsonl --language en --output_dir whisper-blocks

Each record has a `file_name`, relative to the file's directory, and its `text`. A clip lasts at most 30 seconds.
"""

from pathlib import Path

import soundfile
from datasets import load_dataset
from peft import get_peft_model
from scipy.signal import resample_poly
from torch import Tensor
from transformers import (
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from kuramoto_hf import KuramotoConfig

parser = HfArgumentParser(Seq2SeqTrainingArguments)
parser.add_argument("model")
parser.add_argument("file", type=Path)
parser.add_argument("--language", required=True)
parser.set_defaults(output_dir="whisper-blocks", learning_rate=4e-4, warmup_steps=0.1, remove_unused_columns=False)
training, args = parser.parse_args_into_dataclasses()

processor = WhisperProcessor.from_pretrained(args.model, language=args.language, task="transcribe")
extractor = processor.feature_extractor


def collate(records: list[dict[str, str]]) -> dict[str, Tensor]:
    clips = []
    for record in records:
        waveform, rate = soundfile.read(args.file.parent / record["file_name"], always_2d=True)
        if len(waveform) > rate * extractor.chunk_length:
            raise ValueError(f"{record['file_name']} is longer than {extractor.chunk_length} seconds. Split it.")
        clips.append(resample_poly(waveform.mean(1), extractor.sampling_rate, rate))
    features = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    texts = processor.tokenizer([record["text"] for record in records], padding=True, return_tensors="pt")
    # The model prepends the start token itself.
    return {"input_features": features, "labels": texts.input_ids.masked_fill(texts.attention_mask == 0, -100)[:, 1:]}


model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(args.model), KuramotoConfig(stack="decoder"))
trainer = Seq2SeqTrainer(
    model,
    training,
    train_dataset=load_dataset("json", data_files=str(args.file), split="train"),
    data_collator=collate,
    processing_class=processor,
)
trainer.train()
trainer.save_model()
