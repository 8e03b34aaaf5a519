"""Remake the Fashion-MNIST sample that ships inside the package.

apt-get install dataset-fashion-mnist && python tools/make_sample.py
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from gradwire.data import SAMPLE
from gradwire.data.idx import read_idx

IMAGES_A_CLASS = {"train": 500, "t10k": 100}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
    # Without a timestamp, a second run writes the same bytes.
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=SAMPLE)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for split, count in IMAGES_A_CLASS.items():
        names = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images, labels = (read_idx(args.source / name) for name in names)
        firsts = [np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]
        chosen = np.sort(np.concatenate(firsts))
        write_idx(args.out / names[0], images[chosen])
        write_idx(args.out / names[1], labels[chosen])


if __name__ == "__main__":
    main()
