"""Direct preference optimization with TRL, using `KuramotoConfig` instead of `LoraConfig`.

python scripts/recipes/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct preferences.jsonl --output_dir dpo-blocks

Each record has `prompt`, `chosen` and `rejected`. Every flag of `DPOConfig` applies.
"""

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import DPOConfig, DPOTrainer

from kuramoto_hf import KuramotoConfig

parser = HfArgumentParser(DPOConfig)
parser.add_argument("model")
parser.add_argument("file")
parser.set_defaults(output_dir="dpo-blocks", learning_rate=2e-5, warmup_steps=0.1, bf16=False)
training, args = parser.parse_args_into_dataclasses()

# The reference is the same model with its blocks disabled, so no second copy is loaded.
trainer = DPOTrainer(
    model=args.model,
    args=training,
    train_dataset=load_dataset("json", data_files=args.file, split="train"),
    peft_config=KuramotoConfig(task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
