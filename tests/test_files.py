"""Files as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo
from rlhf_support.data import formats
from rlhf_support.data.formats import TEXT_FORMATS, read_rows
from rlhf_support.protocols import DataSettings

ROWS = [{"prompt": 'Café, "two"; please', "solution": "007"}, {"prompt": "One\ntwo", "solution": "NA"}]
CSV = 'prompt,solution\n"Café, ""two""; please",007\n"One\ntwo",NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(source, **settings):
    return [row for _, row in read_rows(DataSettings(**settings), source, ["prompt"])]


def read_back(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    for name, text, rows in (
        ("a.csv", CSV, ROWS),
        ("a.jsonl", JSONL, ROWS),
        ("a.TXT", "é, b\n\n 007 \n", ["é, b", "007"]),
    ):
        assert read_back(tmp_path / name, text.replace("\n", newline).encode(encoding)) == rows


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", CSV.replace("t,s", "t;s").replace('",0', '";0').replace('",N', '";N')),
        ("a.tsv", CSV.replace("t,s", "t\ts").replace('",0', '"\t0').replace('",N', '"\tN')),
        ("a.csv", CSV.replace("prompt,solution", " Prompt , SOLUTION ")),
        ("a.csv", "Prompt\nMade on Monday, by hand\n\n" + CSV),
        ("a.csv", "sep=,\n" + CSV.replace("007\n", "007\n\n,\n")),
        ("a.csv", CSV.replace("solution\n", "solution,,\n").replace("007", "007,,")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n  \n").strip()),
    ],
)
def test_layouts(tmp_path, name, text):
    assert read_back(tmp_path / name, text) == ROWS


@pytest.mark.parametrize("name, pack", [("a.jsonl.gz", gzip), ("a.json.bz2", bz2), ("a [1].CSV.xz", lzma)])
def test_compressed_files(tmp_path, name, pack):
    assert read_back(tmp_path / name, pack.compress((CSV if pack is lzma else JSONL).encode())) == ROWS


def test_a_large_list_under_one_key(tmp_path):
    rows = [{"prompt": "x" * 1000}] * 11_000
    assert read_back(tmp_path / "a.json", json.dumps({"data": rows})) == rows


def test_short_utf8_is_not_taken_for_another_encoding(tmp_path):
    for text in "£5 and €6", "12+34=?", "\x1b[1m%&$\x91", "# coding: latin-1 é", "Ã©":
        assert read_back(tmp_path / "a.txt", text) == [text]


def test_windows_1252_is_read(tmp_path):
    assert read_back(tmp_path / "a.txt", "£5 and €6".encode("cp1252")) == ["£5 and €6"]


def test_a_declaration_in_the_text_is_not_obeyed(tmp_path):
    lines = ["What does encoding='cp1252' do?", *["plain"] * 2000, "café"]
    assert read_back(tmp_path / "a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_its_byte_order_mark(tmp_path, encoding):
    assert read_back(tmp_path / "a.csv", ("\ufeff" + CSV).encode(encoding)) == ROWS
    with pytest.raises(ppo.InputError, match="byte-order mark. Save it again"):
        read_back(tmp_path / "a.csv", CSV.encode(encoding))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_a_row_past_the_limit_is_refused_by_its_line(tmp_path, name, monkeypatch):
    monkeypatch.setattr(formats, "LONGEST_ROW", 100)
    with pytest.raises(ppo.InputError, match=f"{name}, line 2: the row has more than"):
        read_back(tmp_path / name, '"prompt"\n"' + "x" * 101 + '"\n')
    assert len(read_back(tmp_path / "list.json", json.dumps(ROWS * 9))) == 18


def test_a_name_is_no_pattern(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a1.parquet")
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(tmp_path / "b.parquet")
    assert read((tmp_path / "b.parquet").rename(tmp_path / "a[1].parquet")) == ROWS[:1]
    (tmp_path / "c[1]").mkdir()
    (tmp_path / "c[1]/train.csv").write_text(CSV, "utf-8")
    assert read(tmp_path / "c[1]/train.csv") == ROWS
    with pytest.raises(ppo.InputError, match="taken for a pattern. Rename the folder"):
        read(tmp_path / "c[1]")


def test_a_row_that_names_the_column_is_no_header(tmp_path):
    rows = ["Good, very good, fine", "The staff were polite, prompt, and kind", "One, two, three"]
    assert read_back(tmp_path / "a.csv", "\n".join(["prompt", *rows])) == [{"prompt": row} for row in rows]


def test_a_dataframe_gives_its_rows(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "w7"}], "n": 0.123456789012}, {"prompt": None, "n": None}]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert read(pandas.read_parquet(tmp_path / "a.parquet")) == rows
    assert read(pandas.DataFrame(ROWS)) == ROWS and read(pandas.Series(["a", "b"])) == ["a", "b"]


def test_with_one_column_a_comma_is_text(tmp_path):
    assert read_back(tmp_path / "a.csv", 'prompt\nWell, yes\n"No, no"') == [
        {"prompt": "Well, yes"},
        {"prompt": "No, no"},
    ]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", CSV + "Well, yes,3\n", "line 5: 3 cells under a header of 2"),
        ("a.csv", CSV + "alone\n", "line 5: 1 cells"),
        ("a.csv", CSV + '"never closed,1\nnext,2\n', "line 5: unexpected end"),
        ("a.csv", "question,answer\na,b\n", "line 1: no column 'prompt'.*--prompt_column"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
        ("a.jsonl", JSONL + '{"prompt": "cut\n', "line 3: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "line 1: the list is never closed"),
        ("a.jsonl", JSONL + '{"a":' * 100_000, "line 3: not valid JSON"),
        ("a.txt", "\u0401\n".encode() + "é\n".encode("cp1252"), "line 1: it is not UTF-8.*as UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "line 1: Compressed file ended"),
    ],
    ids=lambda value: repr(value)[-25:],
)
def test_a_broken_file_names_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ppo.InputError, match=f"{name}, {message}"):
        read_back(tmp_path / name, content)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from(',;"\n\t'), max_size=12)
CELL = TEXT.map(lambda text: f"a{text}z")


@given(st.lists(st.fixed_dictionaries({"prompt": CELL, "n": CELL}), min_size=1), st.sampled_from(",;\t"), st.booleans())
def test_what_is_written_is_read_back(tmp_path_factory, rows, separator, utf16):
    folder, table, encoding = tmp_path_factory.getbasetemp(), io.StringIO(), "utf-16" if utf16 else "utf-8"
    csv.writer(table, delimiter=separator).writerows([["prompt", "n"], *(row.values() for row in map(ordered, rows))])
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, text in ("a.csv", table.getvalue()), ("a.jsonl", lines), ("a.json", json.dumps(rows, indent=0)):
        assert read_back(folder / name, text.encode(encoding)) == rows


def ordered(row):
    return {"prompt": row["prompt"], "n": row["n"]}


@given(st.binary(max_size=30) | TEXT.map(lambda text: f"prompt,n\n{text}".encode()), st.sampled_from(TEXT_FORMATS))
def test_any_bytes_give_rows_or_a_plain_error(tmp_path_factory, content, suffix):
    try:
        assert isinstance(read_back(tmp_path_factory.getbasetemp() / f"b{suffix}", content), list)
    except ppo.InputError as error:
        assert f"b{suffix}, line" in str(error)


def test_parquet_folders_and_datasets(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(test=data).save_to_disk(tmp_path / "splits")
    for folder in "hub", "csv":
        (tmp_path / folder).mkdir()
    data.to_parquet(tmp_path / "hub/train.parquet")  # laid out as a hub data set is
    (tmp_path / "csv/train.csv").write_text(CSV, "utf-8")
    for source in data, *(tmp_path / name for name in ("a.parquet", "saved", "hub", "csv")):
        assert read(source) == ROWS
    assert read(tmp_path / "splits", dataset_split="test") == ROWS
    with pytest.raises(ppo.InputError, match="--dataset_split"):
        read(tmp_path / "splits")


def test_a_folder_of_json_lines_gives_the_rows_of_its_file(tmp_path):
    rows = [{"prompt": "w7", "code": "007", "day": "2020-01-02"}, {"prompt": "w8", "code": 7, "day": "2020-01-03"}]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read(str(tmp_path)) == rows


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "saved"])
def test_a_slice_of_a_folders_split_has_the_rows_of_the_whole(tmp_path, name):
    rows = [{"prompt": f"w{n}", "version": "1.10", "day": "2020-01-02"} for n in range(4)]
    if name == "saved":
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path)
    elif name == "train.csv":
        pandas.DataFrame(rows).to_csv(tmp_path / name, index=False)
    else:
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read(tmp_path, dataset_split="train[:2]") == rows[:2]
    assert read(tmp_path, dataset_split="train[75%:]+train[:1]") == [rows[3], rows[0]]
