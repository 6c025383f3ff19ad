"""Supervised fine-tuning with TRL, using `KuramotoConfig` instead of `LoraConfig`.

python scripts/recipes/sft.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --output_dir sft-blocks

Each record has `messages`, `prompt` and `completion`, or `text`. Every flag of `SFTConfig` applies.
"""

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

from kuramoto_hf import KuramotoConfig

parser = HfArgumentParser(SFTConfig)
parser.add_argument("model")
parser.add_argument("file")
parser.set_defaults(output_dir="sft-blocks", learning_rate=4e-4, warmup_steps=0.1, bf16=False)
training, args = parser.parse_args_into_dataclasses()

trainer = SFTTrainer(
    model=args.model,
    args=training,
    train_dataset=load_dataset("json", data_files=args.file, split="train"),
    peft_config=KuramotoConfig(task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
