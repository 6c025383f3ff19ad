"""Metrics that compare generated text with references."""

import re
from collections.abc import Iterable
from decimal import Decimal

# A minus sign counts unless it follows a word or a number, as in 10-3. Commas count only between thousands.
_NUMBER = re.compile(r"((?<![\w)])[-−]\$?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def extract_final_number(text: str) -> Decimal | None:
    """Return the first number after `####`, which marks the answer in GSM8K, or else the last number."""
    if not (matches := _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]):
        return None
    sign, digits = matches[0]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def compute_text_metrics(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Score `(generated, reference)` pairs. `final_number` covers only the references that contain a number."""
    matches: dict[str, list[bool]] = {"exact_match": [], "final_number": []}
    for generated, reference in pairs:
        matches["exact_match"].append(generated.strip() == reference.strip())
        if (number := extract_final_number(reference)) is not None:
            matches["final_number"].append(extract_final_number(generated) == number)
    return {name: sum(values) / len(values) for name, values in matches.items() if values}
