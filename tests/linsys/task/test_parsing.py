import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from linsys_hf._shared.errors import UserError
from linsys_hf.task.parsing import MAX_CHARACTERS, parse_system


@pytest.mark.parametrize(
    "text",
    [
        "1 -2 | 0\n4 1 | 12\n",
        "1 -2 0; 4 1 12",
        "1,-2|0;4,1|12;",
        "1, -2, 0\r\n4, 1, 12\r\n\r\n",
        "1;-2;0\n4;1;12",
        "1 -2 | 0 ;\n4 1 | 12 ;",
        "1\t-2\t0\t\t\n,,,\n4\t1\t12",
        "1,-2,|,0\n4,1,|,12",
        "\ufeff+1\u00a0\u22122 = 0\n4.0 1.00 = 1.2e1",
        '"1","-2","0"\n"4","1","12"',
        "# homework\nSystem 2\nx1,x2,b\n1,-2,0  # first\n4,1,12",
        "| x | y | b |\n|---|---|---|\n| 1 | -2 | 0 |\n| 4 | 1 | 12 |",
        "[[1, -2, 0], [4, 1, 12]]",
        "[[ 1 -2  0]\n [ 4  1 12]]",
        "[1 -2 0; 4 1 12]",
        "```text\n(1, -2, 0)\n(4, 1, 12)\n```",
        '// exported\n{"A": [["1", "-2"], [4, 1]], "b": [0, "12"]}',
        json.dumps([[1, -2, 0], [4, 1, 12]], indent=2),
        "[[[1, -2], [4, 1]], [0, 12]]",
        '{"A": [[1, -2], [4, 1]], "b": [0, 12], "note": "x"}',
        "{'a': [[1, -2], [4, 1],], 'B': [0, 12]}",
    ],
)
def test_equivalent_notations_parse_equally(text):
    assert parse_system(text) == ([[1, -2], [4, 1]], [0, 12])


@given(
    st.integers(2, 4).flatmap(lambda n: st.lists(st.tuples(*[st.integers()] * (n + 1)), min_size=n, max_size=n)),
    st.sampled_from([" ", ",", ", ", "\t"]),
    st.sampled_from([" ", "|", " | ", " = "]),
    st.sampled_from(["\n", "\r\n", ";", " ;\n"]),
)
def test_formatted_rows_round_trip(rows, gap, bar, end):
    text = end.join(f"{gap.join(map(str, row[:-1]))}{bar}{row[-1]}" for row in rows)
    assert parse_system(text) == ([list(row[:-1]) for row in rows], [row[-1] for row in rows])


@given(st.text('012 ,;|=-.e[]{}":Ab#\n', max_size=30))
def test_any_text_gives_a_pair_or_a_user_error(text):
    with contextlib.suppress(UserError):
        assert len(parse_system(text)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("1,(2),0\n4,1,2", r"contains '\(2\)'"),
        ("NaN,2,0\n4,1,2", "contains 'NaN'"),
        ("b,x,y\n0,1,2\n2,4,1", "last column"),
        ("1 0; 0 1", "not square"),
        ("1 0 1\n0 1", "row 2 has 2 numbers"),
        ("1,,0,1\n0,1,2", "Row 1 contains ''"),
        ("1 0 1\n0 l 2", "Row 2 contains 'l'"),
        ("1 0.5 1\n0 1 2", "'0.5'"),
        ("1 | 0 1\n0 | 1 2", "one number after its bar"),
        ("1.000 0 1\n0 1 2", "thousands or units"),
        ("1,000 1\n1,000 2", "separators for thousands"),
        ('{"A": [[1]]}', 'keys "A" and "b"'),
        ('{"A": [[1]], "b": [1], "b": [2]}', "same key twice"),
        ('{"A": [[1]], "b": [1', "not valid JSON"),
        pytest.param('{"A": [[%s]], "b": [1]}' % ("1" * 5000), "not valid JSON", id="too many digits"),
        pytest.param("1" * (MAX_CHARACTERS + 1), "limit", id="too long"),
    ],
)
def test_ambiguous_system_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        parse_system(text)
