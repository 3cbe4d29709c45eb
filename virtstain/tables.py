"""CSV files as spreadsheets save them, in and out."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from virtstain.errors import NoHeaderError, TableError
from virtstain.files import write_whole

MAX_BYTES = 1 << 29
PATIENT_COLUMNS = (
    "patient",
    "patient_id",
    "patientid",
    "patient_no",
    "patient_number",
    "patient_no.",
    "patient_nr",
    "patient_#",
    "patient_code",
    "patient_name",
    "group",
)
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS, _MAX_COLUMNS = 50, 16_384
_END = "\ud800"
"""Put below the last line, to see whether a quotation swallows it. No UTF-8 file holds it."""
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_LOST = re.compile(r"n/?a|nan|null|#[A-Z/0]+[!?]?|\d[.,]\d+E\+(1[1-9]|[2-9]\d)", re.IGNORECASE)
"""What stands for no value, and a long number of which a spreadsheet kept only the first digits."""
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_HARMLESS = re.compile(rf"[+/-]+|[+-]ve|{_NUMBER.pattern}( ?[^\W\d]+|%)?")
"""Grades such as ++ and -ve, and numbers with a unit."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt")


def column_key(title: str) -> str:
    """`Patient ID` and `patient_id` are one column."""
    return re.sub(r"[\s_-]+", "_", title.strip().lower())


def name_key(name: str) -> str:
    """Equal for two ways of typing one name."""
    return unicodedata.normalize("NFC", name).casefold()


def numbered(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A name that repeats, or is `taken`, gets a number."""
    used, distinct = Counter(taken), []
    for name in names:
        used[name] += 1
        distinct.append(name if used[name] == 1 else f"{name} ({used[name]})")
    return distinct


@dataclass(frozen=True)
class Row:
    where: str
    """The file and line, for messages."""
    cells: list[str]
    columns: dict[str, int]
    separator: str

    def text(self, column: str) -> str:
        """Empty if the table has no such column."""
        return self.cells[self.columns[column]] if column in self.columns else ""

    def filled(self, column: str) -> str:
        if not self.text(column):
            raise TableError(f"{self.where} has nothing under {column}. Fill it in, or remove the row.")
        if _LOST.fullmatch(self.text(column)):
            raise TableError(f"{self.where}: {column} is {self.text(column)}. Fill it in, or remove the row.")
        return self.text(column)

    def path(self, column: str, folder: Path) -> Path:
        """A file named in the table, which lies in `folder`."""
        return folder / Path(self.filled(column).replace("\\", "/")).expanduser()

    def number(self, column: str) -> float:
        given = self.text(column)
        text = given.replace("\u2212", "-")
        if self.separator != ";" and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise TableError(
                f"{self.where}: {column} is {given!r}, whose comma may be decimal or not. Use a point."
            )
        text = text.replace(",", ".")
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise TableError(
                f"{self.where}: {column} is {given!r}. Give a plain number, without units or grouping."
            )
        return float(text)


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: dict[str, int]
    rows: list[Row]

    def first_used(self, columns: Sequence[str]) -> str | None:
        """The first of `columns` that any row fills in."""
        return next((column for column in columns if any(row.text(column) for row in self.rows)), None)


def read_table(path: Path, required: Sequence[str]) -> Table:
    """The header is the first row that names every `required` column. Empty rows and totals are left out."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TableError(f"{path} is over {MAX_BYTES >> 20} MB. Split it.")
        text = f"{path.read_text('utf-8-sig')}\n{_END}"
        for separator in _SEPARATORS:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
            for _, header in islice(lines, _MAX_TITLE_ROWS):
                if set(required) <= set(map(column_key, header)) and _END not in "".join(header):
                    return _table(path, header, lines, separator)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, csv.Error) as error:
        raise TableError(f"{path} is not CSV text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    raise NoHeaderError(f"{path} has no header row with the columns {', '.join(required)}. Add one.")


def _table(path: Path, header: list[str], lines: Iterable[tuple[int, list[str]]], separator: str) -> Table:
    if len(header) > _MAX_COLUMNS:
        raise TableError(f"{path} has over {_MAX_COLUMNS:,} columns. Remove those that are not needed.")
    keys = [column_key(title) for title in header]
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise TableError(f"{path} has two columns named {repeated[0]}. Rename one.")
    columns, rows = {key: index for index, key in enumerate(keys) if key}, list[Row]()
    for number, cells in lines:
        if cells == [_END]:
            break
        if cells and cells[-1].endswith(_END):
            after = rows[-1].where if rows else f"the header of {path}"
            raise TableError(f'A " opens in the row after {after}, and never closes. Remove it.')
        if any(cells[len(header) :]):
            raise TableError(
                f"{path}, line {number}, has more cells than the header. "
                f"Quote any cell that holds {separator!r}."
            )
        if any(cells) and cells != header:
            rows.append(
                Row(f"{path}, line {number}", (cells + [""] * len(header))[: len(header)], columns, separator)
            )
    while rows and _is_total(rows[-1]):
        rows.pop()
    if not rows:
        raise TableError(f"{path} has no rows below its header.")
    return Table(header, columns, rows)


def _is_total(row: Row) -> bool:
    title, *others = filter(None, row.cells)
    return bool(_TOTAL.fullmatch(title)) and not any(re.search(r"[^\W\d]{2}", cell) for cell in others)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    write_whole(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}" if math.isfinite(value) else ""
    # A spreadsheet would run such text as a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not _HARMLESS.fullmatch(str(value)) else value
