"""Create a regression file and a multi-label file from the E2E dataset, for the results in docs/tasks.md.

    python scripts/e2e_tasks.py e2e/train.csv OUTPUT_DIRECTORY

Each description has a meaning representation, a list of attributes. The score is its customer rating, and the labels
are the names of its attributes.
"""

import csv
import json
import re
import sys
from pathlib import Path

RATINGS = {"1 out of 5": 1, "low": 1, "3 out of 5": 3, "average": 3, "5 out of 5": 5, "high": 5}


def main(input_file: Path, output_directory: Path) -> None:
    with input_file.open(encoding="utf-8", newline="") as file:
        pairs = [(row["ref"], dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", row["mr"]))) for row in csv.DictReader(file)]
    ratings = [(text, attributes["customer rating"]) for text, attributes in pairs if "customer rating" in attributes]
    files = {
        "ratings.jsonl": [{"text": text, "score": RATINGS[rating]} for text, rating in ratings],
        "facts.jsonl": [{"text": text, "labels": sorted(attributes.keys() - {"name"})} for text, attributes in pairs],
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (output_directory / name).write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
