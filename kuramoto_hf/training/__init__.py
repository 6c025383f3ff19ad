"""The fine-tuning program: `kuramoto finetune`, or `accelerate launch -m kuramoto_hf.finetune`."""
