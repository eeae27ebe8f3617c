import csv
import io

import pytest

import tileproof as tp
from tileproof.importers.case_table import read_table

HEADER = "case_name,input_shape,input_dtype,input_datarange,output_shape,view_shape,tile_shape,scalar,scalar_type"
ROW = 'one,"[5, 40]",int64,"[-9, 9]","[5, 40]","[4, 32]","[2, 32]",9007199254740993,int64'
TABLE = f"{HEADER}\n{ROW}\n"
FIRST_TABLES = [f"pypto_cases/{name}_st_test_cases.csv" for name in ("Add", "Adds", "Exp", "Sum")]


def rows_of(tmp_path, text, name="Adds_cases.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return list(read_table(tmp_path / name))


def separated(separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows(csv.reader(io.StringIO(TABLE)))
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        f"My cases\n\n{HEADER.upper()}\n,,,\n{ROW.replace('int64', ' INT64 ')}\n\n",
        separated(";"),
        separated("\t"),
    ],
)
def test_a_table_however_it_is_saved(tmp_path, text):
    (row,) = rows_of(tmp_path, text)
    assert row.case.id == "add-one-int64-5x40,int64:9007199254740993-range=-9..8-view4x32-tile2x32"


@pytest.mark.parametrize(
    ("old", "new", "status", "reason"),
    [
        ('"[5, 40]",int64', '"[5, x]",int64', "error", "line 2, column input_shape: 'x' is not a whole number"),
        ("int64,", "int65,", "error", "column input_dtype: unknown data type"),
        ("[-9, 9]", "[9, -9]", "error", "column input_datarange"),
        ("9007199254740993", "", "error", "column scalar: is empty"),
        ('"[5, 40]",int64', '"[5, 40]",int8', "error", "does not fit int8"),
        ('"[2, 32]"', "[2, 32]", "error", "more cells than the header"),
    ],
)
def test_a_bad_row_is_named_and_the_others_run(tmp_path, old, new, status, reason):
    bad, good = rows_of(tmp_path, f"{HEADER}\n{ROW.replace(old, new, 1)}\n{ROW}\n")
    assert bad.status == status and reason in bad.reason and "Adds_cases.csv, line 2" in bad.reason
    assert good.case.label == "one.2"


def test_a_column_is_never_ignored(tmp_path):
    rows = rows_of(tmp_path, f"{HEADER},alpha,skip\n{ROW},2\n{ROW},,TRUE\n{ROW}\n")
    assert [row.status for row in rows] == ["unsupported", "skipped", None] and "alpha" in rows[0].reason


@pytest.mark.parametrize(
    ("text", "encoding", "message"), [(TABLE, "utf-16", "UTF-8"), ("a,b\n", "utf-8", "input_shape")]
)
def test_a_file_that_cannot_be_read(tmp_path, text, encoding, message):
    with pytest.raises(tp.BadInput, match=message):
        rows_of(tmp_path, text, encoding=encoding)


def test_a_huge_row_is_skipped_at_once(project):
    project.write("Adds.csv", TABLE + ROW.replace("5, 40", "1000000, 1000000").replace("one", "=1+1"))
    project.run("run", "Adds.csv")
    results = project.results()
    assert list(results.status) == ["passed", "skipped"] and "1,000,000,000,000" in results.reason[1]


def test_pyptos_first_tables_on_sim(project, outside_data):
    project.run("run", *(outside_data / name for name in FIRST_TABLES))
    assert project.results().status.value_counts().to_dict() == {"passed": 122, "skipped": 1}


@pytest.mark.conformance
def test_pyptos_first_tables_on_pypto_cpu(project, outside_data, pypto_cpu):
    tables = (outside_data / name for name in FIRST_TABLES)
    print(project.run("run", *tables, "--backend", "pypto-cpu", "--max-elements", 2**20 - 1))
    assert project.results().status.value_counts().to_dict() == {"passed": 70, "skipped": 48, "unsupported": 5}
