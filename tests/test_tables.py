import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigengossip.io.tables import Table


@pytest.fixture
def table(tmp_path):
    def open_text(text):
        (tmp_path / "table.txt").write_text(text, encoding="utf-8")
        return Table.open(tmp_path / "table.txt")

    return open_text


def numbers(table):
    return [[table.number(cell, row) for cell in row.cells] for row in table.body()]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3000,4\n",
        "1.5\t-2\n3000\t4",
        " 1.5   -2\n3e3    +4 \n",
        "1.5 | \u22122\n3000 | 4\n",
        "1,5;-2\n3.000;4\n",
        "1,5 -2\n3000,0 4\n",
        '"1,5","-2"\n"3000","4"\n',
        '1.5,-2\n"3,000",4\n',
        "sep=;\nx;y\n1.5;-2;;\n;;;\n3000;4;;\n",
        "Results, second try\n\n,x,y\n,1.5,-2\n,3000,4\n",
        "# x y\n1.5 -2 # first\n% aside\n3000 4\n",
    ],
)
def test_the_same_numbers_are_read_from_any_layout(table, text):
    assert numbers(table(text)) == [[1.5, -2], [3000, 4]]


@given(
    rows=st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-999, 999)), min_size=1),
    delimiter=st.sampled_from(",;\t| "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([[], [("first value", "second")]]),
)
def test_what_the_csv_module_writes_is_read_exactly(
    tmp_path_factory, rows, delimiter, quoting, header
):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(header + rows)
    table = Table.open(path)
    assert [tuple(row.cells) for row in table.head] == header
    assert numbers(table) == list(map(list, rows))


def test_the_body_goes_on_past_the_rows_that_set_the_layout(table):
    found = table("x,y\n" + "".join(f"{i},0\n" for i in range(1000)))
    assert [(row.line, row.cells[0]) for row in found.body()] == [
        (i + 2, str(i)) for i in range(1000)
    ]


@pytest.mark.parametrize("last", ["7", "7.5", "4000000000"])
def test_a_grid_of_integers_may_end_in_any_number(table, last):
    assert table("1,2\n" * 300 + f"3,{last}\n").grid()[-1].tolist() == [3, float(last)]


def test_a_space_in_one_early_name_does_not_split_it(table):
    assert table("New York\ta\na\tb\nb\tc\nc\td\n").sample[0].cells == ["New York", "a"]


def test_a_very_long_row_with_quotes_is_read(table):
    assert table('"a"' + ",0.123456789" * 15_000).width == 15_001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n\n", "no rows of data"),
        ("1,2\n#DIV/0!,4\n5,6\n", "line 2: '#DIV/0!' is not a number"),
        ("1,2,3\n4,,6\n", "line 2: a value is missing"),
        ("1;2\n1,250;4\n", "line 2: '1,250' could be thousands or a decimal"),
        ('1,2\n"3\n",4\n', "line 2: a quote is not closed"),
        ("1\0,\x002\0\n", "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(table, text, message):
    with pytest.raises(ValueError, match=message):
        numbers(table(text))
