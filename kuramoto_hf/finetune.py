"""The module for `accelerate launch -m kuramoto_hf.finetune` and `torchrun -m kuramoto_hf.finetune`."""

import sys

from kuramoto_hf.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
