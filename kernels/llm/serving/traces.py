"""A CSV file of requests: when each arrives, and how long its prompt and its answer are."""

import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tapein import InputError
from tapein.cell_numbers import plain_number
from tapein.csv_text import CsvTable, joined, read_csv
from tapein.documents import shown

from ..passes import MAX_TOKENS

_MS_PER_UNIT = {"": 1e3, "s": 1e3, "sec": 1e3, "seconds": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_ARRIVALS = {
    word + unit: ms
    for word in ("arrival", "arrivaltime", "arrivedat", "timestamp", "time")
    for unit, ms in _MS_PER_UNIT.items()
}
_PROMPTS = (
    *("prompt_tokens", "context_tokens", "input_tokens", "input_length", "request_tokens"),
    *("num_prefill_tokens", "prompt_length", "prompt_len", "input_len", "prompt", "isl"),
)
_ANSWERS = (
    *("new_tokens", "generated_tokens", "output_tokens", "output_length", "response_tokens"),
    *("num_decode_tokens", "completion_tokens", "output_len", "generate", "osl"),
)
_MAX_SPAN_MS = 1e11  # three years
_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?")


def read_trace(path: str | Path) -> list[tuple[float, int, int]]:
    """Each request's milliseconds after the first, its prompt tokens and its new ones, in order of arrival."""
    table = read_csv(path, _PROMPTS, "trace of requests", "prompt lengths")
    arrival = _column(path, table, tuple(_ARRIVALS), "arrival times", "arrival_s")
    prompt = _column(path, table, _PROMPTS, "prompt lengths", "prompt_tokens")
    answer = _column(path, table, _ANSWERS, "answers' lengths", "new_tokens")
    if not table.rows:
        raise InputError(f"{path} has a header but no requests. Add a row for each.")
    requests, unit_ms = list[Any](), _ARRIVALS[joined(arrival)]
    for line, cells in table.rows:
        try:
            time_ms = _time_ms(arrival, cells.get(arrival, ""), table.decimal_comma, unit_ms)
            requests.append(
                (time_ms, *(_length(x, cells.get(x, ""), table.decimal_comma) for x in (prompt, answer)))
            )
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    requests.sort(key=lambda x: x[0])
    first_ms = requests[0][0]
    if requests[-1][0] - first_ms > _MAX_SPAN_MS:
        raise InputError(
            f"{path}: the arrivals span more than three years. Give them all as dates or all as numbers, "
            "and name the column by its unit, as in arrival_ms."
        )
    return [
        (time_ms - first_ms, prompt_tokens, new_tokens) for time_ms, prompt_tokens, new_tokens in requests
    ]


def _column(path: str | Path, table: CsvTable, names: tuple[str, ...], meaning: str, usual: str) -> str:
    found = [x for x in table.columns if joined(x) in map(joined, names)]
    if not found:
        raise InputError(f"{path} has no column of {meaning}. Name one {usual}.")
    if len(found) > 1:
        raise InputError(f"{path} has several columns of {meaning}: {', '.join(found)}. Keep one.")
    return found[0]


def _time_ms(column: str, cell: str, decimal_comma: bool, unit_ms: float) -> float:
    try:
        if date := _DATE.match(cell):
            day = "{:0>4}-{:0>2}-{:0>2}".format(*re.split("[-/]", date[0]))
            moment = datetime.fromisoformat(day + cell[date.end() :].removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e3
        if math.isfinite(time_ms := float(plain_number(cell, decimal_comma)) * unit_ms):
            return time_ms
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"{column} = {shown(cell, 40)}: should be a number, or a time such as 2023-11-16 18:15:46.68."
    )


def _length(column: str, cell: str, decimal_comma: bool) -> int:
    """Traces have requests that failed, with no tokens. They count as one."""
    text = plain_number(cell, decimal_comma, is_whole=True)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(
            f"{column} = {cell}: its point may mark thousands or decimals. Write the digits alone."
        )
    if not re.fullmatch(r"\d{1,9}(\.0*)?", text) or float(text) > MAX_TOKENS:
        raise ValueError(
            f"{column} = {shown(cell, 40)}: should be a whole number of tokens, up to {MAX_TOKENS:,}."
        )
    return max(int(float(text)), 1)
