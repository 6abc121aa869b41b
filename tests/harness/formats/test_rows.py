"""The CSV and JSON row encoders."""

import csv
import io
import json

import pytest

from harness.formats.rows import write_csv_rows, write_json_rows


def test_write_csv_rows_encodes_each_value_type():
    run = {"method": "a,b", "settings": {"lr": 1}, "seed": 0}
    chunks = [
        [run | {"value": None}, run | {"value": -0.1}],
        [run | {"value": 1e-20}, run | {"settings": {"lr": 1.0}, "value": None}],
    ]
    assert "".join(write_csv_rows(["method", "settings", "seed", "value"], chunks)) == (
        "method,settings,seed,value\n"
        '"a,b","{""lr"": 1}",0,\n'
        '"a,b","{""lr"": 1}",0,-0.1\n'
        '"a,b","{""lr"": 1}",0,1e-20\n'
        '"a,b","{""lr"": 1.0}",0,\n'
    )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", "\ta", "\ra"])
def test_write_csv_rows_escapes_formulas_but_not_negative_numbers(text):
    output = "".join(write_csv_rows(["name", "value"], [[{"name": text, "value": -1.0}] * 2]))
    assert list(csv.reader(io.StringIO(output)))[1:] == [[f"'{text}", "-1.0"]] * 2


@pytest.mark.parametrize("chunk_count", [0, 1, 3])
def test_write_json_rows_joins_chunks_into_one_array(chunk_count):
    rows = [{"name": "é"}, {"name": None}]
    assert json.loads("".join(write_json_rows([rows] * chunk_count))) == rows * chunk_count
