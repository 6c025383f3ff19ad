"""The time in which the command's default blocks reach the final validation loss of LoRA under TRL's SFTTrainer.

python scripts/benchmarks/time_to_loss.py LORA_LEARNING_RATE [the flags of kuramoto finetune, with --max_steps]
"""

import math
import sys

from finetuning import BATCHING_OPTIONS, create_sft_trainer, open_quiet_job, time_training

from kuramoto_hf.training.arguments import create_training_parser

# Fractions of LoRA's step count. The learning rate decays to zero, so a short run is not a prefix of a longer one.
STEP_FRACTIONS = 0.5, 0.75, 1.0, 1.5


def main() -> None:
    flags = create_training_parser("time_to_loss.py", __doc__).parse_explicit_arguments(sys.argv[2:])
    with open_quiet_job(flags) as job:
        trainer = create_sft_trainer(job, learning_rate=float(sys.argv[1]), **BATCHING_OPTIONS[0])
        lora_seconds = time_training(trainer)
        lora = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        target_loss = job.create_trainer(lora, verbose=False).evaluate()["eval_loss"]
    print(f"LoRA: loss {target_loss:.4f} after {flags['max_steps']} steps and {lora_seconds:.1f} s")
    for fraction in STEP_FRACTIONS:
        with open_quiet_job(flags | {"max_steps": (steps := math.ceil(fraction * flags["max_steps"]))}) as job:
            seconds = time_training(trainer := job.create_trainer(job.load_model()))
            loss = trainer.evaluate()["eval_loss"]
        print(
            f"Blocks: loss {loss:.4f} after {steps} steps and {seconds:.1f} s, {seconds / lora_seconds:.0%} of LoRA's"
        )
        if loss <= target_loss:
            return


if __name__ == "__main__":
    main()
