"""Tables as people save them."""

import pytest

from ringway.files import FileError
from ringway.tables import parse_table, read_table
from ringway.units import parse_size

COLUMNS = {"name": (), "size": ("bytes",), "start": ("start_time",)}


def column(cells, delimiter=","):
    rows = [f'x{delimiter}"{cell}"' for cell in cells]
    return parse_table("\n".join([f"name{delimiter}c", *rows]), "t", {"name": (), "c": ()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "name,size,start\na,1000,0.5\nb,20,1",
        "name,size,start\r\na,1000,0.5\r\n\r\n,,\r\nb,20,1\r\n",
        "sep=;\nNAME; Bytes ;Start Time\na;1.000;0,5\nb;20;1",
        "Sizes, by name\n\nstart\tname\tsize\tnote\n0.5\ta\t1 000\n1\tb\t20\tlast\t\n",
        '"name", "size", "start"\n"a", "1,000", "500ms"\n# a comment\n"b", "20", "1"',
        "name|size (kB)|start [ms]\na|1|500\nname|size (kB)|start [ms]\nb|0.02|1000",
    ],
)
def test_all_read_the_same(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    table = read_table(tmp_path / "t", COLUMNS)
    assert table.texts("name") == ["a", "b"]
    assert table.numbers("size", parse_size, whole=True).tolist() == [1000, 20]
    assert table.moments("start").tolist() == [0.5, 1]


def test_rows_know_their_lines_and_columns_may_be_absent():
    table = parse_table('Title\nname,other\n\n"a\nb",1\nc,2\n', "t", COLUMNS, ["size", "start"])
    assert (table.lines, table.ignored, "size" in table) == ([4, 6], ["other"], False)
    assert table.moments("start", default=7).tolist() == [7, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "t: the file is empty"),
        ("a,1,0", "t, line 1: there is no header that names name, size, start"),
        ("\nname,size\n", "t, line 2: there is no column start; the header has name, size"),
        ("name,size,bytes,start", "t, line 1: the columns 'size' and 'bytes' both mean size"),
        ("name,size,start\na,1,0,5", "t, line 2: the row has 4 cells and the header 3"),
        ('name,size,start\n"a,1,0\nb,1,0\n', "t, line 2: a quote is never closed"),
        ('name,size,start\n"a,1,0\nb,1,0', "t, line 2: a quote is never closed"),
        ("name,size,start\na,1,0\nb", "t, line 3: size: the cell is empty"),
        ("name,size,start\na,many,0", "t, line 2: size: 'many' is not a number"),
        ("name,size,start\na,nan,0", "t, line 2: size: 'nan' is not a finite number"),
        ("name,size,start\na,-1,0", "t, line 2: size: '-1' is below 0"),
        ("name,size,start\na,1.5,0", "t, line 2: size: '1.5' is not a whole number"),
    ],
)
def test_errors_name_line_and_cause(text, message):
    with pytest.raises(FileError) as raised:
        parse_table(text, "t", COLUMNS).numbers("size", whole=True)
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1,234", "0,5"], ",", [1.234, 0.5]),
        (["1,234", "1,000,000.5"], ",", [1234, 1_000_000.5]),
        (["1.234", "1.000,5"], ";", [1234, 1000.5]),
        (["1,234", "2"], ";", [1.234, 2]),
        (["1.234", "2"], ";", [1.234, 2]),
        (["1'234.5", "1.5E+03"], ";", [1234.5, 1500]),
    ],
)
def test_a_column_settles_its_decimal_mark(cells, delimiter, values):
    assert column(cells, delimiter).numbers("c").tolist() == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["2", "1,234"], "could be 1234 or 1.234"), (["0.5", "0,5"], "as its decimal mark")],
)
def test_numbers_that_could_be_either_are_refused(cells, message):
    with pytest.raises(FileError, match=f"line 3: .*{message}"):
        column(cells).numbers("c")


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31 23:59:59.5000000", "2024-02-01 00:00:01"],
        ["2024-01-31T23:59:59.5Z", "2024-02-01T01:00:01+01:00"],
        ["2024/01/31 23:59:59.5", "2024/2/1 0:00:01"],
        ["31.01.2024 23:59:59,5", "01.02.2024 00:00:01"],
        ["31/01/24 23:59:59.5", "01/02/24 00:00:01"],
        ["1/31/2024 11:59:59.5 PM", "2/1/2024 12:00:01 AM"],
        ["Jan 31, 2024 23:59:59.5", "Thu, 1 February 2024 00:00:01 GMT"],
        ["31-Jan-24 23:59:59.5", "Thu Feb 1 00:00:01 2024"],
        ["01/02/2024 10:00:00", "01/02/2024 10:00:01.5"],  # either way, the same day
        ["10:00", "10:00:01.5"],
        ["11:59:59.5 PM Mar 31, 2024", "[00:00:01 Apr 1, 2024]"],
        ["2024-01-31 23:59:59.5 UTC", "2024-02-01 01:00:01 GMT+1"],
        ["11:59:59.5 A.M.", "12:00:01 P.M."],
        ["23:59:59.5", "00:00:01"],
        ["20240131235959.5", "20240201000001"],
        ["20240131235959500", "20240201000001000"],
        ["20240131T235959.5Z", "20240201T010001+0100"],
        ["1706745599500", "1706745601000"],
    ],
)
def test_dates_count_from_the_earliest(cells):
    assert column(cells).moments("c").tolist() == [0, 1.5]
    assert column(cells[::-1]).moments("c").tolist() == [1.5, 0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024 10:00", "02/02/2024 10:00"], "could have the day or the month first"),
        (["13/02/2024 10:00", "02/13/2024 10:00"], "in another order"),
        (["2024-02-01 10:00", "2024-02-30 10:00"], "is not a date"),
        (["2024-02-01 10:00", "2024-02-01 25:00"], "is not a date"),
        (["20:00", "03:00"], "or across midnight"),
        (["23:59", "00:01", "12:00", "23:59:30"], "or across midnight"),
        (["20240201100000", "20240230100000"], "is not a date"),
        (["2024-02-01 10:00", "Feb 2024 10:00"], "is not a date"),
        (["2024-02-01 10:00", "11:00"], "is not a date"),
        (["2024-02-01 10:00", "240202 10:00"], "is not a date"),
        (["2024-02-01 10:00", "2024-02-01 10:00 EST"], "is not a date"),
        (["2024-02-01 10:00", ""], "the cell is empty"),
    ],
)
def test_doubtful_dates_are_refused(cells, message):
    with pytest.raises(FileError, match=f"line 3: c: .*{message}"):
        column(cells).moments("c")


@pytest.mark.parametrize(
    "text",
    [
        "name,size_kb,StartMs\ntotal,2,1500\n",
        "name,size,start\n-,(kB),ms\ntotal,2,1500\n",
        "name,size,start,start_ms\ntotal,2000,\uff11\uff0e\uff15,7\n",
        "start,size,name\n1.5,2000,total\nTotal,2000,\n",
    ],
)
def test_units_and_totals_are_not_taken_for_data(text):
    table = parse_table(text, "a.csv", {"name": (), "size": (), "start": ()})
    assert table.numbers("size", parse_size).tolist() == [2000]
    assert (table.texts("name"), table.moments("start").tolist()) == (["total"], [1.5])


def test_a_last_row_may_be_named_total():
    table = parse_table("name,size\n1,5\ntotal,6\n", "a.csv", {"name": (), "size": ()}, ["name"])
    assert table.texts("name") == ["1", "total"]
