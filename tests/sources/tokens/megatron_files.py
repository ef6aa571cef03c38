import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def write_megatron(prefix, documents, dtype="uint16", *, sentence=1 << 30, modes=False):
    """Each document is stored as sequences of up to ``sentence`` tokens."""
    parts = [[each[at : at + sentence] for at in range(0, len(each), sentence)] for each in documents]
    lengths = np.array([len(part) for each in parts for part in each], "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    boundaries = np.cumsum([0, *map(len, parts)], dtype="<i8")
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, CODES[dtype], len(lengths), len(boundaries))
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(head + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes() + bytes(len(lengths) * modes))
    return prefix
