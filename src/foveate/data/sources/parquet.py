"""A source for Parquet files with encoded images in a column, as on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.core.errors import FoveateError, require
from foveate.data.base import Entry, NumberedSource
from foveate.data.labels.columns import ColumnNames, find_fields
from foveate.data.values import create_entry


class ParquetSource(NumberedSource):
    """The shards of one split, in order. At most two row groups are in memory."""

    def __init__(self, shards: Sequence[Path], columns: ColumnNames) -> None:
        try:
            footers = {shard: pq.read_metadata(shard) for shard in shards}
        except pa.ArrowInvalid as error:
            raise FoveateError(f"{shards[0]} is not a readable Parquet file: {error}") from error
        self.locations = [
            (shard, group, row)
            for shard, footer in footers.items()
            for group in range(footer.num_row_groups)
            for row in range(footer.row_group(group).num_rows)
        ]
        self.indices = range(len(self.locations))
        schema = pq.read_schema(shards[0])
        fields = find_fields(schema.names, str(shards[0]), columns)
        self.classes = _read_class_names(schema, fields.get("label"))
        for shard, footer in footers.items():
            shard_schema = footer.schema.to_arrow_schema()
            require(
                set(fields.values()) <= set(shard_schema.names)
                and _read_class_names(shard_schema, fields.get("label")) == self.classes,
                f"{shards[0]} and {shard} differ in their columns or class names. Pass one.",
            )

        @lru_cache(2)
        def read_row_group(shard: Path, group: int) -> pa.Table:
            with pq.ParquetFile(shard) as file:
                table = file.read_row_group(group, list(fields.values()))
                return table.rename_columns(list(fields))

        self._read_row_group = read_row_group

    def read(self, name: str) -> Entry:
        shard, group, row = self.locations[int(name)]
        (item,) = self._read_row_group(shard, group).slice(row, 1).to_pylist()
        return create_entry(name, item["image"], item.get("label"), item.get("boxes"))


def _read_class_names(schema: pa.Schema, column: str | None) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
