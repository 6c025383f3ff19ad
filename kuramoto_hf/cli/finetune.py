"""`kuramoto finetune`: train blocks in a frozen model."""

__lazy_modules__ = ["kuramoto_hf.training.run"]

from kuramoto_hf.training.arguments import create_training_parser
from kuramoto_hf.training.run import finetune
from linsys_hf._shared.flags import FlagParser

DESCRIPTION = "Train Kuramoto blocks in a frozen model. Without data, it trains on Python's reference manual."


def create_parser() -> FlagParser:
    return create_training_parser("kuramoto finetune", DESCRIPTION)


def main(argv: list[str]) -> dict[str, float]:
    flags = create_parser().parse_explicit_arguments(argv)
    return finetune(flags)
