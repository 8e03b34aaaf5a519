"""One IDX file, the format of MNIST.

A file holds two zero bytes, a type code, the number of dimensions, a big-endian 32-bit size for
each dimension, and then the values, big-endian too.
"""

import math
import struct
from functools import partial
from pathlib import Path

import numpy as np

from gradwire.data.arrays import Stored
from gradwire.data.source import MAX_DEFLATE_RATIO, ByteSource, damaged, head, is_gzip

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_DIMENSIONS = 8


def open_idx(path: Path) -> Stored:
    """Open an IDX file, gzipped or not whatever its name, or raise UsageError."""
    packed, header = is_gzip(path), head(path, 4 + 4 * _MAX_DIMENSIONS)
    error = partial(damaged, path, unpacked=packed)
    if len(header) < 4:
        raise error(len(header), "the file ends within the header")
    zero, code, dimensions = struct.unpack_from(">HBB", header)
    if zero or code not in _TYPES or not 0 < dimensions <= _MAX_DIMENSIONS:
        raise error(0, f"it starts with {header[:4].hex(' ')}, which is not an IDX header")
    if len(header) < (start := 4 + 4 * dimensions):
        raise error(len(header), "the file ends within the header")
    shape, dtype = struct.unpack_from(f">{dimensions}I", header, 4), np.dtype(_TYPES[code])
    claim = f"{' x '.join(map(str, shape))} values"
    end, size = start + math.prod(shape) * dtype.itemsize, path.stat().st_size
    if end == start:
        raise error(4, f"its header claims {claim}, so it is empty")
    if packed and end > size * MAX_DEFLATE_RATIO:
        raise error(4, f"its header claims {claim}, too many for {size} bytes")
    # Asking for one byte more also makes gzip verify its checksum.
    source = ByteSource.of(path, end + 1)
    if source.size < end:
        raise error(source.size, f"the file ends, but its header claims {claim}")
    if source.size > end:
        raise error(end, f"data follows the {claim} that its header claims")
    return Stored(source, start, shape, dtype)
