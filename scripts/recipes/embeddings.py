"""Sentence embeddings with sentence-transformers, using `KuramotoConfig` instead of `LoraConfig`.

python scripts/recipes/embeddings.py sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl --output_dir embedding-blocks

Each record has an `anchor` and a `positive` text. The other positives in its batch are its negatives.
"""

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser

from kuramoto_hf import KuramotoConfig

parser = HfArgumentParser(SentenceTransformerTrainingArguments)
parser.add_argument("model")
parser.add_argument("file")
parser.set_defaults(output_dir="embedding-blocks", learning_rate=4e-4, warmup_steps=0.1, batch_sampler="no_duplicates")
training, args = parser.parse_args_into_dataclasses()

model = SentenceTransformer(args.model)
model.add_adapter(KuramotoConfig(task_type="FEATURE_EXTRACTION"))
pairs = load_dataset("json", data_files=args.file, split="train").select_columns(["anchor", "positive"])
trainer = SentenceTransformerTrainer(model, training, train_dataset=pairs, loss=MultipleNegativesRankingLoss(model))
trainer.train()
model.save_pretrained(training.output_dir)
