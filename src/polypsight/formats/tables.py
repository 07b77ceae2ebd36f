"""Read CSV tables in any common dialect, and write them with spreadsheet formulas escaped."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from polypsight.core.errors import InputError, LimitError, format_error
from polypsight.core.limits import MAX_COLUMNS, MAX_TABLE_BYTES, check_file_size
from polypsight.media.filesystem import write_atomically

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 50  # rows searched for the header
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_GROUPED_NUMBER = {  # by decimal separator
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(\{decimal}\d*)?")
    for decimal, thousands in (".,", ",.")
}


@dataclass(frozen=True)
class Table:
    """Rows of stripped strings, keyed by `normalise_column_name` of each heading."""

    path: Path
    columns: list[str]
    rows: list[dict[str, str]]
    line_numbers: list[int]  # one per row
    delimiter: str

    def create_row_error(self, index: int, message: str) -> InputError:
        """Return an error that prefixes `message` with the path and line of row `index`."""
        printable = "".join(char if char.isprintable() else " " for char in message[:300])
        return InputError(f"{self.path}, line {self.line_numbers[index]}: {printable}")

    def parse_numbers(self, column: str) -> list[float | None]:
        """Parse `column`, with None for blanks. The decimal separator is inferred per column."""
        cells = [re.sub(r"\s", "", row[column]).replace("\u2212", "-") for row in self.rows]
        parsed = [{decimal: _parse_number(cell, decimal) for decimal in ".,"} for cell in cells]
        decimals = {".", ","}
        for index, (cell, values) in enumerate(zip(cells, parsed, strict=True)):
            valid = {decimal for decimal, value in values.items() if value is not None}
            if cell and not valid:
                raise self.create_row_error(index, f"{column} is '{cell}', which is not a number")
            decimals &= valid or decimals
            if not decimals:
                message = f"{column} mixes decimal points and commas, as in '{cell}'"
                raise self.create_row_error(index, message)
        for index, (cell, values) in enumerate(zip(cells, parsed, strict=True)):
            implies_point = "," not in cell and self.delimiter != ";"
            if len(decimals) == 2 and values["."] != values[","] and not implies_point:
                options = " or ".join(f"{value:g}" for value in values.values())
                advice = "remove the thousands separator, or append a 0 to the decimals"
                raise self.create_row_error(index, f"{column} '{cell}' may be {options}; {advice}")
        return [values[max(decimals)] for values in parsed]


def read_table(
    path: Path, required: Sequence[str] = (), aliases: Mapping[str, str] | None = None
) -> Table:
    """Read the table whose header has the `required` columns, after renaming by `aliases`."""
    text = read_text(path)
    try:
        delimiter, header_index, columns = _find_header(path, text, required, aliases or {})
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
        table = Table(path, [name for name in columns if name], [], [], delimiter)
        header = next(islice(reader, header_index, None))
        for record in reader:
            cells = [_unescape_cell(cell.strip()) for cell in record]
            if not any(cells) or record == header:
                continue  # an empty row, or a repeated header in concatenated files
            table.line_numbers.append(reader.line_num)
            if any(cells[len(columns) :]):
                message = f"more cells than the header; quote any with a '{delimiter}'"
                raise table.create_row_error(-1, message)
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            table.rows.append(dict.fromkeys(table.columns, "") | row)
    except csv.Error as error:
        raise InputError(f"{path}: not a CSV table: {format_error(error)}") from error
    return table


def read_text(path: Path) -> str:
    """Read a UTF-8 table or annotation file of at most `MAX_TABLE_BYTES`."""
    try:
        check_file_size(path, MAX_TABLE_BYTES)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 or CSV UTF-8") from error
    except (OSError, ValueError) as error:  # ValueError: an invalid file name
        raise InputError(f"{path}: {format_error(error)}") from error


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write Excel-compatible CSV. Formula-like strings are escaped, so pass numbers as numbers."""
    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, columns))
        writer.writerows(map(_escape_cell, row) for row in rows)


def normalise_column_name(heading: str) -> str:
    """Return `heading` in lower case, with `_` for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def _parse_header(headings: list[str], aliases: Mapping[str, str]) -> list[str]:
    """An alias applies only if its target column is absent."""
    names = [normalise_column_name(_unescape_cell(heading.strip())) for heading in headings]
    present = set(names)
    return [name if aliases.get(name) in present else aliases.get(name, name) for name in names]


def _find_header(
    path: Path, text: str, required: Sequence[str], aliases: Mapping[str, str]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's row index and its column names."""
    candidates = []
    for delimiter in _DELIMITERS:
        stream = io.StringIO(text[:100_000], newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        for index, record in enumerate(islice(reader, _MAX_HEADER_ROW)):
            names = _parse_header(record, aliases)
            rank = len(set(required) & set(names)), sum(map(bool, names)), -index
            candidates.append((rank, delimiter, index, names))
    if not any(rank[1] for rank, *_ in candidates):
        raise InputError(f"{path}: the table is empty")
    _, delimiter, index, names = max(candidates, key=lambda candidate: candidate[0])
    if sum(map(bool, names)) > MAX_COLUMNS:
        raise LimitError(f"{path}: past the limit of {MAX_COLUMNS:,} columns")
    if missing := [name for name in required if name not in names]:
        present = ", ".join(filter(None, names))[:200]
        raise InputError(f"{path}: no column named {', '.join(missing)}; found {present}")
    if duplicates := [name for i, name in enumerate(names) if name and name in names[:i]]:
        raise InputError(f"{path}: two columns map to {duplicates[0]}; keep one")
    return delimiter, index, names


def _parse_number(cell: str, decimal: str) -> float | None:
    """Parse `cell` with `decimal` as the decimal separator. Return None if it is invalid."""
    thousands = "," if decimal == "." else "."
    digits = cell.removesuffix("%")
    if "_" in digits or (thousands in digits and not _GROUPED_NUMBER[decimal].fullmatch(digits)):
        return None
    try:
        value = float(digits.replace(thousands, "").replace(decimal, "."))
    except ValueError:
        return None
    return (value if digits == cell else value / 100) if math.isfinite(value) else None


def _escape_cell(cell: object) -> object:
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
