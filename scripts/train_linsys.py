"""`linsys train` for a launcher: accelerate launch scripts/train_linsys.py --output_dir DIR"""

import sys

from linsys_hf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
