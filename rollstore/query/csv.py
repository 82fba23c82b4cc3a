"""The cells of a CSV file as text. DuckDB finds the delimiter."""

import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from rollstore.query.sql import SETTINGS
from rollstore.schema.errors import InputError

MAX_LINE = 2_000_000  # bytes
_SNIFF = f"""select Delimiter, SkipRows, len(Columns) from sniff_csv(?, header = false, quote = '"', escape = '"',
    comment = '', max_line_size = {MAX_LINE}, all_varchar = true, ignore_errors = true, sample_size = 2048)"""
_PLAIN: dict[str, Any] = {"header": False, "auto_detect": False, "hive_partitioning": False}
_PLAIN |= {"quotechar": '"', "escapechar": '"', "max_line_size": MAX_LINE, "buffer_size": 4 * MAX_LINE}


class Cells(NamedTuple):
    """Some rows, with NULL for an empty cell. skipped: how many empty lines the file begins with."""

    rows: pa.RecordBatch
    delimiter: str
    skipped: int


def read_cells(path: Path) -> Generator[Cells, None, None]:
    """The header is a row like any other. A row with too few or too many cells is an error."""
    settings: dict[str, Any] = SETTINGS | {"threads": 1, "memory_limit": "400MB", "temp_directory": ""}
    with tempfile.TemporaryDirectory(prefix="rollstore-") as folder, duckdb.connect(config=settings) as connection:
        # DuckDB would take the user's path for a pattern or a URL.
        link = Path(folder, "table.csv.gz" if path.suffix.lower() == ".gz" else "table.csv")
        link.symlink_to(path.absolute())
        try:
            connection.execute("set enable_progress_bar = false")
            ((delimiter, skipped, width),) = connection.execute(_SNIFF, [str(link)]).fetchall()
            columns = {f"column {number + 1}": "varchar" for number in range(width)}
            table = connection.read_csv(str(link), sep=delimiter, skiprows=skipped, columns=columns, **_PLAIN)
            for rows in table.to_arrow_reader(8192):
                yield Cells(rows, delimiter, skipped)
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).replace(str(link), path.name).partition("Possible")[0].partition("The search space")[0]
            raise InputError(
                f"{'; '.join(line[:200] for line in cause.splitlines() if line)}. A table must be saved as UTF-8, "
                "with no title above its header, and with as many cells in every line as the header has"
            ) from None
