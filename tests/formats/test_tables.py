import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polypsight.core.errors import InputError
from polypsight.formats.tables import read_table, write_table


def write_and_read_table(tmp_path, text, *arguments):
    path = tmp_path / "t.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, *arguments)


@pytest.mark.parametrize(
    "text",
    [
        "team,score\nA,0.5\nB b,1\n",
        "\ufeffTeam;SCORE\r\nA;0,5\r\nB b;1\r\n",
        "team\tscore\nA\t.5\nB b\t1.0",
        "sep=;\nteam;score\nA;50%\nB b;100 %\n",
        "Results, final, of 2024\n,,\n team , score ,\n\nA, 0.5,\n,,\nB b ,1,\n",
        'score,team\r"0,5","A"\r"1","B b"\r',
        "team,score\nA,0.5\nteam,score\nB b,1\n",
        "entrant|score\nA|5e-1\nB b|1\n",
    ],
)
def test_common_dialects_are_parsed(tmp_path, text):
    table = write_and_read_table(tmp_path, text, ["team", "score"], {"entrant": "team"})
    assert [row["team"] for row in table.rows] == ["A", "B b"]
    assert table.parse_numbers("score") == [0.5, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;n\nx;1.234\ny;0,5\n", [1234, 0.5]),
        ("a;n\nx;1,234\ny;0,5\n", [1.234, 0.5]),
        ('a,n\nx,"1,234.5"\ny,\n', [1234.5, None]),
        ("a,n\nx,1.234\n", [1.234]),
    ],
)
def test_decimal_separator_is_inferred_per_column(tmp_path, text, expected):
    assert write_and_read_table(tmp_path, text, ["n"]).parse_numbers("n") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "no column named n; found a, b"),
        ("n,N\n1,2\n", "two columns"),
        ("a,n\nx,0,5\n", "line 2: more cells"),
        ("a,n\nx,1\n\ny,fast\n", "line 4: n is 'fast'"),
        ("a,n\nx,nan\n", "not a number"),
        ("a;n\nx;1.234\n", "may be 1.234 or 1234"),
        ("a;n\nx;0.5\ny;0,5\n", "mixes"),
        ('a,n\n"x,1\ny,2\n', "not a CSV table"),
        ("a,n\né,1\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_table_error_states_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        write_and_read_table(tmp_path, text, ["n"]).parse_numbers("n")


def test_formulas_are_escaped(tmp_path):
    path = tmp_path / "t.csv"
    write_table(path, ["=a", "n"], [["=1+1", -0.5], [" @x", None], ["-é", float("nan")]])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    rows = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    assert rows == [["'=a", "n"], ["'=1+1", "-0.5"], ["' @x", ""], ["'-é", ""]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("a=+-@',;|\"\n é", max_size=6).map(str.strip), min_size=1, max_size=4))
def test_text_round_trips(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_table(path, ["text", "n"], [[cell, 1] for cell in cells])
    assert [row["text"] for row in read_table(path, ["text", "n"]).rows] == cells
