"""`kuramoto export`: write an adapter and its base model as one standalone model."""

import argparse
from pathlib import Path
from typing import Any

from kuramoto_hf.hub import push_folder
from kuramoto_hf.storage.export_files import read_export_config
from kuramoto_hf.tuner.export import check_output_directory, export_model
from kuramoto_hf.tuner.loading import load_kuramoto
from linsys_hf._shared.errors import UserError


def create_parser() -> argparse.ArgumentParser:
    description = "Write an adapter and its base model as one model that needs only torch and transformers."
    parser = argparse.ArgumentParser(prog="kuramoto export", description=description, allow_abbrev=False)
    add_flag = parser.add_argument
    add_flag("adapter", help="The adapter's directory or Hub repo.")
    add_flag("--output_dir", type=Path, required=True, help="The directory to write the model to.")
    add_flag("--steps", "--settle_steps", type=int, help="The default step count; by default, the adapter's.")
    add_flag("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="The base's dtype.")
    add_flag("--unquantized", action="store_true", help="Do not quantize a base that was quantized for training.")
    add_flag("--max_shard_size", help="A size such as 2GB; by default an eighth of the model, from 100MB to 5GB.")
    add_flag("--model_revision", help="The adapter's branch, tag or commit on the Hub.")
    add_flag("--trust_remote_code", action="store_true", help="Run the custom code of the base model or tokenizer.")
    add_flag("--overwrite_output_dir", action="store_true", help="Replace an earlier export in --output_dir.")
    add_flag("--hub_model_id", help="Also upload the model to this Hub repo.")
    add_flag("--hub_private_repo", action="store_true", default=None, help="Require that repo to be private.")
    return parser


def main(argv: list[str]) -> None:
    args = create_parser().parse_args(argv)
    directory = args.output_dir.expanduser()
    check_output_directory(directory)
    if read_export_config(directory) and not args.overwrite_output_dir:
        raise UserError(f"--output_dir {directory} already contains an export. Pass --overwrite_output_dir.")
    if args.hub_private_repo and not args.hub_model_id:
        raise UserError("--hub_private_repo requires --hub_model_id.")
    trust: dict[str, Any] = {"trust_remote_code": args.trust_remote_code}
    quantization: dict[str, Any] = {"quantization_config": False} if args.unquantized else {}
    model = load_kuramoto(
        args.adapter, steps=args.steps, revision=args.model_revision, dtype=args.dtype, **trust, **quantization
    )
    export_model(model, directory, max_shard_size=args.max_shard_size, **trust)
    print(f"Exported the model to {directory}. Load it with trust_remote_code=True.")
    if args.hub_model_id:
        commit = push_folder(directory, args.hub_model_id, private=args.hub_private_repo, **trust)
        print(f"Uploaded it: {commit.commit_url}")
