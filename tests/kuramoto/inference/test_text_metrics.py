from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuramoto_hf.inference.text_metrics import compute_text_metrics, extract_final_number


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 7\nQuestion 2", "7"),
        ("She pays $1,250.50.", "1250.5"),
        ("He is left with -$5", "-5"),
        ("It takes 10-12", "12"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("So it is 18. ####", "18"),
        ("No idea.", None),
    ],
)
def test_final_number_is_the_marked_or_the_last_one(text, number):
    assert extract_final_number(text) == (number and Decimal(number))


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["{:f}", "{:,f}", "It is {:,f}.", "2\n#### {:f} or 3"]))
def test_formatted_number_is_parsed_back(number, template):
    assert extract_final_number(template.format(number)) == number


def test_final_number_skips_references_without_a_number():
    pairs = [("It is 4.0", "#### 4"), ("five", "5"), (" red", "red"), ("red", "Red")]
    assert compute_text_metrics(pairs) == {"exact_match": 0.25, "final_number": 0.5}
    assert compute_text_metrics(pairs[2:]) == {"exact_match": 0.5}
