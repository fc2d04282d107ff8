"""Read Parquet and Feather, whole or a piece at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from ppmodels import limits
from ppmodels.tables.files import pieces

_BYTES_AT_ONCE = 2**16  # of each column; without a buffer, a whole row group would be read


def read_arrow(file: IO[bytes], kind: str, limited: bool) -> pd.DataFrame:
    from pyarrow import dataset  # slow to import

    form = dataset.ParquetFileFormat() if kind == "parquet" else dataset.IpcFileFormat()
    source = form.make_fragment(file)
    if limited:
        limits.check_file(source.count_rows(), len(source.physical_schema) - 1)
    return _as_frame(source.to_table(), source.physical_schema, 0)


def arrow_pieces(file: IO[bytes], kind: str) -> Iterator[tuple[int, pd.DataFrame]]:
    """Each piece, after the number of its first row. There is one even if there is no row."""
    if kind == "parquet":
        from pyarrow import parquet  # slow to import

        source = parquet.ParquetFile(file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
        schema = source.schema_arrow
        batches = source.iter_batches(_rows_at_once(schema), use_threads=False)
    else:
        source = pa.ipc.open_file(file)
        schema, batches = source.schema, map(source.get_batch, range(source.num_record_batches))
    done, step = 0, _rows_at_once(schema)
    for batch in batches:
        for start in range(0, len(batch), step):
            yield done + 1, (table := _as_frame(pa.table(batch.slice(start, step)), schema, done))
            done += len(table)
    if not done:
        yield 1, pd.DataFrame()


def _rows_at_once(schema: pa.Schema) -> int:
    return max(pieces.CELLS_AT_ONCE // (len(schema) + 4), pieces.FEWEST_ROWS)


def _as_frame(rows: pa.Table, schema: pa.Schema, start: int) -> pd.DataFrame:
    """Of the rows from that position on. A named index becomes a column."""
    table, described = rows.to_pandas(), schema.pandas_metadata or {}
    for column in described.get("columns", ()):
        # Parquet itself keeps only categories of text.
        if column.get("pandas_type") == "categorical" and column.get("name") in table:
            table[column["name"]] = table[column["name"]].astype("category")
    index: Any
    for index in described.get("index_columns", ()):
        if isinstance(index, dict):  # a range, which is stored as its ends alone
            whole = pd.RangeIndex(index["start"], index["stop"], index["step"], name=index["name"])
            if len(own := whole[start : start + len(table)]) == len(table):
                table.index = own
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named) if named else table
