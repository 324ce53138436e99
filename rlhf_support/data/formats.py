"""Reading rows of data.

To add a text format, put its suffix in TEXT_FORMATS and its reader in `read_file`. For a binary one, follow
".parquet" through `read_rows` and `read_dataset`.
"""

import csv
import glob
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer
import fsspec

from rlhf_support.console import InputError, require, say
from rlhf_support.protocols import DataSettings
from rlhf_support.rollouts import is_chat

TEXT_FORMATS = (".txt", ".jsonl", ".json", ".csv", ".tsv")
LONGEST_ROW = 20_000_000  # characters, or bytes for a line
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters. Shorten it, or save a list of rows as .json."


def read_rows(cfg: DataSettings, source: Any, wanted: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row of any source, with a name for its place. A table's header has one of the `wanted` columns."""
    if hasattr(source, "iloc"):  # pandas. Through JSON, arrays become lists and gaps None.
        source = json.loads(source.to_json(orient="records", double_precision=15, default_handler=str))
        source = [without_added_keys(row, None) for row in source]
    if not isinstance(source, (str, Path)):
        require(isinstance(source, Iterable) and not isinstance(source, dict), "dataset must be a list or one table.")
        yield from ((f"dataset row {number}", row) for number, row in enumerate(table_rows(source), 1))
        return

    path = Path(source)
    formats = (*TEXT_FORMATS, ".parquet")
    if file_format(path) in formats:
        require(path.exists(), f"There is no file {path}. Check the path.")
    else:
        require(not path.is_file(), f"Cannot read {path}. Save it as one of {', '.join(formats)}.")
    if path.is_file() and file_format(path) in TEXT_FORMATS:
        yield from ((f"{path}, line {line}", row) for line, row in read_file(path, wanted))
    else:
        rows = table_rows(read_dataset(cfg, source, wanted))
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def table_rows(table: Iterable) -> Iterable:
    if not hasattr(table, "features"):
        return table
    return (without_added_keys(row, table.features) for row in table)


def without_added_keys(value: object, feature: object, is_printed: bool = False) -> Any:
    """Arrow gives each dict the keys of all the rows, as null. Remove those from tools and calls, which are printed."""
    if not isinstance(value, (list, dict)):
        return value
    if isinstance(value, list):
        return [without_added_keys(item, getattr(feature, "feature", feature), is_printed) for item in value]
    if feature is not None and not isinstance(feature, dict):  # It is stored as JSON, and so came back as it was.
        return value
    kept = {}
    for key, item in value.items():
        inner = (feature or {}).get(key)
        was_given = item is not None or getattr(inner, "dtype", None) == "null"  # No row has a value for it.
        if was_given or not is_printed:
            kept[key] = without_added_keys(item, inner, is_printed or key in ("tools", "tool_calls"))
    return kept


def file_format(path: Path) -> str:
    """Return the suffix that tells how to read a file: ".csv" for "Prompts.CSV.gz"."""
    name = path.stem if fsspec.utils.infer_compression(path.name) else path.name
    return Path(name).suffix.lower()


def read_dataset(cfg: DataSettings, source: str | Path, wanted: Sequence[str]) -> Iterable:
    """Return the rows of a Parquet file, a data set folder or a data set on the hub."""
    import datasets  # Only now: it takes a second and 100 MB that other runs can do without.
    import pyarrow.parquet

    path = Path(source)
    try:
        if path.is_file():  # `datasets` would take a name such as a[1].parquet for a pattern, and may serve its cache.
            return datasets.Dataset(pyarrow.parquet.ParquetFile(path).read())
        split = cfg.dataset_split
        names = [part.partition("[")[0].strip() for part in split.split("+")]  # as in "train[:100]+test"
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(path)
            splits = {name: saved[name] if isinstance(saved, dict) else saved for name in names}
            return sliced({name: list(table_rows(table)) for name, table in splits.items()}, split)
        # The library would read "007" as 7, and a date as an object. So in a folder it only finds the text files.
        if path.is_dir():
            require(not glob.has_magic(str(path.resolve())), f"{path} would be taken for a pattern. Rename the folder.")
            found = datasets.load_dataset_builder(str(path), cfg.dataset_config).config.data_files
            files = {name: [Path(file) for file in found[name]] for name in names}
            if all(file_format(file) in set(TEXT_FORMATS) - {".txt"} for name in names for file in files[name]):
                rows = {name: [row for file in files[name] for _, row in read_file(file, wanted)] for name in names}
                return sliced(rows, split)
        return datasets.load_dataset(str(source), cfg.dataset_config, split=split)
    except InputError:
        raise
    except Exception as error:
        remedy = "Check its name, --dataset_config, and --dataset_split or --eval_split."
        raise InputError(f"Cannot load the data set {source}: {error!r:.300}. {remedy}") from error


def sliced(splits: dict[str, list], wanted: str) -> list:
    """Return the rows that a split such as "train[:10%]" names."""
    from datasets import ReadInstruction

    parts = ReadInstruction.from_spec(wanted).to_absolute({name: len(rows) for name, rows in splits.items()})
    return [row for part in parts for row in splits[part.splitname][part.from_ : part.to]]


def read_file(path: Path, wanted: Sequence[str]) -> Iterable[tuple[int, Any]]:
    """Return the rows of a text file, each with the line where it starts."""
    text = read_text(path)
    if file_format(path) == ".txt":
        return read_lines(text)
    if file_format(path) in (".csv", ".tsv"):
        return rows_under(find_header(path, text, wanted), path, text)
    return read_json(path, text)


def read_text(path: Path) -> str:
    """Unpack and decode a file, and give it plain line ends."""
    try:
        with fsspec.filesystem("file").open(path, compression="infer") as file:
            content = file.read()
    except Exception as error:
        raise InputError(f"{path}, line 1: {error}. Save it again.") from error
    if file_format(path) != ".json":  # There a line may hold all the rows.
        for number, line in enumerate(content.splitlines(), 1):
            if len(line) > LONGEST_ROW:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
    return decode(content, str(path))


def decode(content: bytes, name: str) -> str:
    """Turn bytes into text with plain line ends. They are in a UTF, or else in what Excel saves on Windows."""
    # These arguments keep the library from obeying a declaration in the text, or judging how natural the text looks.
    only_decode: dict = {"preemptive_behaviour": False, "steps": 1, "chunk_size": 1, "threshold": 100}
    text = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], **only_decode)
    fault = f"{name}, line 1: it is not UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Save it again, as UTF-8."
    require(text and "\0" not in str(text.best()), fault)
    return str(text.best()).replace("\r\n", "\n").replace("\r", "\n")


def read_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank. Files that were joined may have byte-order marks within."""
    for number, line in enumerate(text.split("\n"), 1):
        row = re.sub(r"^[\s\ufeff]+", "", line).rstrip()
        if row:
            yield number, row


def read_json(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the rows of a JSON file. They stand one after another, or in one list, or in a list under one key."""
    a_list_on_each_line = re.search(r"\]\s*\n\[", text)
    if text.lstrip().startswith("[") and not a_list_on_each_line:
        yield from json_values(path, text, in_list=True)
        return
    for line, value in json_values(path, text, in_list=False):
        if file_format(path) == ".json" and isinstance(value, dict) and len(value) == 1:
            (inner,) = value.values()
            if isinstance(inner, list) and not is_chat(inner):  # as in {"data": [...]}
                yield from ((line, row) for row in inner)
                continue
        yield line, value


def json_values(path: Path, text: str, in_list: bool) -> Iterator[tuple[int, Any]]:
    """Decode the values of a text, or of the list that it holds, one at a time, so that each has its line."""
    decoder = json.JSONDecoder()
    next_value = re.compile(r"[^\s,]" if in_list else r"[^\s\ufeff]")
    line = 1
    start = 0
    found = next_value.search(text, text.index("[") + 1 if in_list else 0)
    while found:
        line += text.count("\n", start, found.start())
        start = found.start()
        if in_list and text[start] == "]" and not text[start + 1 :].strip():
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error}). Mend it.") from error
        is_wrapper = not in_list and file_format(path) == ".json" and isinstance(value, dict) and len(value) == 1
        require(end - start <= LONGEST_ROW or is_wrapper, f"{path}, line {line}: {TOO_LONG}")
        yield line, value
        found = next_value.search(text, end)
    require(not in_list, f"{path}, line {line}: the list is never closed. Is the file cut short?")


@dataclass
class Header:
    """The line of a table that names its columns."""

    line: int  # from 1
    separator: str
    names: list[str]


NO_SEPARATOR = "\x1f"  # Text never holds this character. In a table of one column, a comma is part of the text.


def find_header(path: Path, text: str, wanted: Sequence[str]) -> Header:
    """Find the line that names a wanted column. That also tells the separator, and that all above is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = text[:100_000].split("\n")[:30]
    found: list[Header] = []
    for number, line in enumerate(lines, 1):
        for separator in NO_SEPARATOR + ",;\t|":
            names = [column_name(cell) for cell in next(csv.reader([line], delimiter=separator))]
            # After the first find, "polite, prompt, and kind" is a sentence in the data, and no header.
            is_sentence = found and number > found[0].line and f"{separator} " in line
            if any(column_name(name) in names for name in wanted) and not is_sentence:
                found.append(Header(number, separator, names))
    remedy = "Add it to the header, or give a full script --prompt_column."
    require(found, f"{path}, line 1: no column {wanted[0]!r} in {lines[0]!r:.200}. {remedy}")

    # A line that says only "Prompt" is a title if a wider header follows it.
    header = next((header for header in found if len(header.names) > 1), found[0])
    if header.line > found[0].line:
        say(f"{path}: line {header.line} is taken as the header, and the lines above it as a title.")
    named = [name for name in header.names if name]
    require(len(set(named)) == len(named), f"{path}, line {header.line}: two columns share a name.")
    return header


def rows_under(header: Header, path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the rows of a CSV or TSV file. Every cell stays text. Empty rows and repeats of the header are skipped."""
    from_header_on = io.StringIO(text.split("\n", header.line - 1)[-1])
    reader = csv.reader(from_header_on, delimiter=header.separator, strict=True, skipinitialspace=True)
    names = header.names
    line = header.line
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(column_name, cells)) != names:
                if any(cells[len(names) :]) or any(names[len(cells) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
                yield line, {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
            line = header.line + reader.line_num  # A quoted cell may span several lines.
    except csv.Error as error:
        remedy = "Quote a cell that holds a separator, and double any quotes inside it."
        raise InputError(f"{path}, line {line}: {error}. {remedy}") from error


def column_name(text: str) -> str:
    """Return the plain form of a column's name: "ground_truth" for " Ground Truth"."""
    return "_".join(text.strip(' "\ufeff').lower().split())
