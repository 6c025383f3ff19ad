"""Train blocks and LoRA of rank 8 under a stock Trainer with LoRA's common recipe: AdamW at 2e-4, without tuning.

python scripts/stock_trainer.py [the flags of kuramoto finetune for the model, the data, the batch and the steps]
"""

import sys
import tempfile

from peft import PeftModel
from transformers import Trainer, TrainingArguments

from kuramoto_hf.comparison.baselines import load_lora_model
from kuramoto_hf.training.arguments import parse_finetune_arguments
from kuramoto_hf.training.job import Job, open_job

LEARNING_RATE, RANK = 2e-4, 8
SHARED_FLAGS = "max_steps", "num_train_epochs", "per_device_train_batch_size", "seed", "bf16", "use_cpu", "disable_tqdm"


def train_and_evaluate(job: Job, model: PeftModel) -> float:
    """Return the validation loss after training."""
    flags = {name: getattr(job.arguments.training, name) for name in SHARED_FLAGS}
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, learning_rate=LEARNING_RATE, save_strategy="no", remove_unused_columns=False, **flags
        )
        trainer = Trainer(model, arguments, data_collator=job.task.collate, train_dataset=job.splits.train)
        trainer.train()
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return job.create_trainer(model, verbose=False).evaluate()["eval_loss"]


def main() -> None:
    with open_job(parse_finetune_arguments(sys.argv[1:])) as job:
        blocks_loss = train_and_evaluate(job, job.load_model())
        lora_loss = train_and_evaluate(job, load_lora_model(job, RANK))
        print(f"Validation loss: blocks {blocks_loss:.4f}, LoRA {lora_loss:.4f}")


if __name__ == "__main__":
    main()
