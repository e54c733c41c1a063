"""A CSV file as people save it, reduced to a header and numbered rows of clean cells."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sim_engine.base.errors import InputError, LimitError
from sim_engine.base.files import StrPath, read_text

from .cell_numbers import is_grouped

MAX_ROWS = 100_000
_MAX_BYTES = 16 << 20
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_SUMMARY_ROWS = ("total", "totals", "grand_total", "average", "median")


@dataclass(frozen=True)
class CsvTable:
    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]  # each with its line number
    decimal_comma: bool


def read_csv(path: StrPath, key_columns: Collection[str], what: str, meaning: str) -> CsvTable:
    """The header is the first line that has one of `key_columns`. Titles above it are passed over.
    Such a column goes by its key however the file joins the words, so `PromptTokens` is `prompt_tokens`.

    Errors call the file `what`, and say that those columns hold `meaning`.
    """
    lines = read_text(path, what, _MAX_BYTES).split("\n")
    start, separator, header = _find_header(path, lines, key_columns, meaning)
    keys = {joined(key): key for key in key_columns}
    columns = [keys.get(joined(name), name) for name in header]
    for name in columns:
        if name and columns.count(name) > 1:
            raise InputError(f"{path}:{start + 1}: the column '{name}' appears twice. Keep one.")
    rows = []
    for line, cells in _records(path, lines, start + 1, separator):
        names = [column_name(cell) for cell in cells]
        if not any(names) or _is_comment(cells[0]) or names == header or names[0] in _SUMMARY_ROWS:
            continue
        if any(cells[len(columns) :]):
            raise InputError(
                f"{path}:{line}: this row has more cells than the header has columns. "
                f"Put quotes round any value that holds a '{separator}'."
            )
        rows.append((line, {name: cell for name, cell in zip(columns, cells) if name and cell}))
        if len(rows) > MAX_ROWS:
            raise LimitError(f"{path} has more than {MAX_ROWS:,} rows, the limit. Give a sample of it.")
    # 1,234 could be either; a comma that cannot be a thousands mark settles it for the file.
    commas = (cell for _, row in rows for cell in row.values() if re.fullmatch(r"[\d. ]+,\d+", cell))
    decimal_comma = any(not is_grouped(cell, ",") for cell in commas)
    return CsvTable([name for name in columns if name], rows, decimal_comma)


def _is_comment(cell: str) -> bool:
    """A spreadsheet's error, such as #DIV/0!, starts like a comment. Its row must be refused, not dropped."""
    return cell.startswith("#") and not re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", cell)


def column_name(text: str) -> str:
    """`Latency (µs)` is `latency_us`."""
    return re.sub(r"\W+", "_", re.sub("[\u00b5\u03bc]", "u", text.lower())).strip("_")


def joined(column: str) -> str:
    """Without the marks between its words, which a header such as `PromptTokens` does not have."""
    return column.replace("_", "")


def _find_header(
    path: StrPath, lines: list[str], keys: Collection[str], meaning: str
) -> tuple[int, str, list[str]]:
    wanted = set(map(joined, keys))
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True)[:1]:
            for _, cells in _records(path, [line], 0, separator):
                columns = [column_name(cell) for cell in cells]
                if len(columns) > 1 and any(joined(name) in wanted for name in columns):
                    return index, separator, columns
    raise InputError(f"{path} has no header with a column of {meaning}. Name one of: {', '.join(keys)}.")


def _records(path: StrPath, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [cell.strip(" \t\x1a\u200b\ufeff") for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}:{start + reader.line_num}: this is not valid CSV: {error}.") from None
