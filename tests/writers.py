"""Writes images, as uint8 (N, H, W, C), and their labels in each format that gradwire reads."""

import gzip
import io
import struct

import h5py
import numpy as np
import PIL.Image

from gradwire.data import splits

CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}
MAGIC = struct.pack("<I", 0xCED7230A)


def both_splits(path):
    return splits.align(splits.open_splits(path))


def noise(count, side=32, classes=3, seed=0):
    images = np.random.default_rng(seed).integers(256, size=(count, side, side, 3), dtype="uint8")
    return images, np.arange(count) * classes // count


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    (PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        stream, format, **options
    )
    return stream.getvalue()


def record_bytes(record):
    cuts = [at for at in range(0, len(record) - 3, 4) if record[at : at + 4] == MAGIC]
    parts = [record[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, len(record)], strict=True)]
    flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def image_record(payload, label):
    if np.ndim(label):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label) + payload
    return struct.pack("<IfQQ", 0, label, 0, 0) + payload


def idx(folder, split, images, labels):
    (folder / f"{split}-images-idx4-ubyte").write_bytes(idx_bytes(images))
    (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels.astype("uint8")))


def idx_gz(folder, split, images, labels):
    idx(folder, split, images, labels)
    for path in folder.glob(f"{split}-*-ubyte"):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
        path.unlink()


def _cifar_rows(images, *labels):
    pixels = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([*(each.astype("uint8") for each in labels), pixels])


def cifar10(folder, split, images, labels):
    names = ["data_batch_1", "data_batch_2"] if split == "train" else ["test_batch"]
    for name, rows in zip(
        names, np.array_split(_cifar_rows(images, labels), len(names)), strict=True
    ):
        (folder / f"{name}.bin").write_bytes(rows.tobytes())


def cifar100(folder, split, images, labels):
    (folder / f"{split}.bin").write_bytes(_cifar_rows(images, labels * 0 + 19, labels).tobytes())


def recordio(folder, split, images, labels):
    records = (image_record(encoded(x, "BMP"), y) for x, y in zip(images, labels, strict=True))
    (folder / f"set_{split}.rec").write_bytes(b"".join(map(record_bytes, records)))


def hdf5(folder, split, images, labels, **options):
    with h5py.File(folder / f"{split}.h5", "w") as file:
        file.create_dataset("images", data=images, **options)
        file["labels"] = labels


def hdf5_chunked(folder, split, images, labels):
    hdf5(folder, split, images, labels, compression="lzf", chunks=(min(64, len(images)), 8, 8, 1))


def hdf5_by_image(folder, split, images, labels):
    hdf5(folder, split, images, labels, compression="lzf", chunks=(1, *images.shape[1:]))


def npz(folder, split, images, labels):
    np.savez(folder / f"{split}.npz", images=images, labels=labels)


def npz_compressed(folder, split, images, labels):
    np.savez_compressed(folder / f"{split}.npz", x=images, y=labels)


def class_folders(folder, split, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / split / f"class{label}").mkdir(parents=True, exist_ok=True)
        (folder / split / f"class{label}" / f"{number:05}.bmp").write_bytes(encoded(image, "BMP"))


FORMATS = [idx, idx_gz, cifar10, cifar100, recordio, hdf5, hdf5_chunked, hdf5_by_image]
FORMATS += [npz, npz_compressed, class_folders]
