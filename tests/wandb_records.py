"""Reads the wandb client's offline files, which are LevelDB logs of protocol buffers."""

import json
import struct
from pathlib import Path

_HEADER_BYTES = 7  # of the file, and of each fragment
_BLOCK_BYTES = 32768
_FULL, _LAST = 1, 4  # the fragment types that complete a record


def iterate_wandb_records(record_type, directory="run"):
    """Yield the records of `record_type` from all offline runs in `directory`, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    paths = Path(directory).glob("wandb/offline-run-*/*.wandb")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        data, offset, payload = path.read_bytes(), _HEADER_BYTES, b""
        while offset + _HEADER_BYTES <= len(data):
            if (padding := -offset % _BLOCK_BYTES) < _HEADER_BYTES:
                offset += padding
            _, size, fragment_type = struct.unpack_from("<IHB", data, offset)
            start, offset = offset + _HEADER_BYTES, offset + _HEADER_BYTES + size
            payload += data[start:offset]
            if fragment_type in (_FULL, _LAST):
                record, payload = Record.FromString(payload), b""
                if record.HasField(record_type):
                    yield getattr(record, record_type)


def decode_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb_history(directory="run"):
    return [decode_items(history.item) for history in iterate_wandb_records("history", directory)]
