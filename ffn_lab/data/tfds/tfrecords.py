"""TFRecord files, read by index. TensorFlow's own reader only goes from the start."""

import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ffn_lab.errors import InputError

# A record is its length (8 bytes), a checksum (4), the data, and another checksum (4).
_HEADER, _FOOTER = 12, 4


class RecordFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._offsets = [_offsets(path) for path in paths]
        self._first = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])

    def __len__(self) -> int:
        return int(self._first[-1])

    def fetch(self, indices: np.ndarray) -> list[bytes]:
        records = [b""] * len(indices)
        shards = np.searchsorted(self._first, indices, "right") - 1
        for shard in np.unique(shards):
            offsets = self._offsets[shard]
            with self._paths[shard].open("rb", buffering=0) as file:
                for place in np.flatnonzero(shards == shard):
                    row = indices[place] - self._first[shard]
                    file.seek(offsets[row] + _HEADER)
                    records[place] = file.read(offsets[row + 1] - offsets[row] - _HEADER - _FOOTER)
        return records

    def where(self, index: int) -> str:
        shard = int(np.searchsorted(self._first, index, "right")) - 1
        return f"record {index - self._first[shard]} of {self._paths[shard]}"


def _offsets(path: Path) -> array.array:
    """Where each record starts, and where the last one ends."""
    offsets = array.array("q", [0])
    try:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            while offsets[-1] < size:
                file.seek(offsets[-1])
                end = offsets[-1] + _HEADER + int.from_bytes(file.read(8), "little") + _FOOTER
                if end > size:
                    raise InputError(f"{path} is cut short or damaged. Prepare the data set again.")
                offsets.append(end)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return offsets
