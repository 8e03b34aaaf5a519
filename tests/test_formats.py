"""Every format of images gives the same data set, however it was saved, or a clear error."""

import gzip
import io
import os
import pickle
import re
import struct
import sys
import tracemalloc
import zipfile
import zlib

import h5py
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import writers
from gradwire.data import open_dataset, splits
from gradwire.errors import UsageError
from writers import FORMATS, both_splits, encoded, noise

IMAGES, LABELS = noise(12)
every_format = pytest.mark.parametrize("write", FORMATS, ids=lambda write: write.__name__)


def assert_holds(dataset, images=IMAGES, labels=LABELS):
    samples = list(dataset)
    assert all(image.dtype == torch.uint8 and type(label) is int for image, label in samples)
    assert np.array_equal([image.permute(1, 2, 0) for image, _ in samples], images)
    assert [label for _, label in samples] == list(labels)


@every_format
def test_a_folder_gives_both_splits_among_stray_files(tmp_path, write):
    folder = tmp_path / "unpacked here"
    folder.mkdir()
    write(folder, "train", IMAGES, LABELS + 1)
    write(folder, "test", IMAGES[4:], LABELS[4:] + 1)
    for stray in (".DS_Store", "README.txt", "batches.meta.txt", "._train.npz", "model.bin"):
        (folder / stray).write_text("not data")
    (folder / "plots").mkdir()
    (folder / "plots" / "loss.png").write_bytes(encoded(IMAGES[0]))
    train, validation = both_splits(tmp_path)
    assert_holds(train)
    assert_holds(validation, IMAGES[4:], LABELS[4:])
    assert (train.classes, validation.classes) == (3, 3)
    assert_holds(open_dataset(folder))


@every_format
def test_upper_case_names(tmp_path, write):
    write(tmp_path, "train", IMAGES, LABELS)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.rename(path.with_name(path.name.upper()))
    assert_holds(open_dataset(tmp_path))


@every_format
@pytest.mark.filterwarnings("ignore:This")
def test_loader_processes_read_the_same(tmp_path, write):
    write(tmp_path, "train", IMAGES, LABELS)
    dataset = open_dataset(tmp_path)
    assert_holds(dataset)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_holds(loader)
    assert_holds(pickle.loads(pickle.dumps(dataset)))


@every_format
def test_memory_is_flat_at_ten_times_the_size(tmp_path, write):
    peaks = []
    for count in (400, 4000):
        (folder := tmp_path / str(count)).mkdir()
        write(folder, "train", IMAGES[np.arange(count) % 12], np.arange(count) % 3)
        tracemalloc.start()
        dataset = open_dataset(folder)
        assert sum(dataset[index][0].numel() for index in range(0, count, 40)) == count // 40 * 3072
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The pixels grow by 11 MB.
    assert peaks[1] - peaks[0] < 3e6


@every_format
def test_a_cut_file_is_named_with_an_offset(tmp_path, write):
    write(tmp_path, "train", IMAGES, LABELS)
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    os.truncate(largest, largest.stat().st_size * 2 // 3 + 1)
    with pytest.raises(UsageError, match=rf"{re.escape(str(largest))}, offset \d+"):
        list(open_dataset(tmp_path))


@pytest.mark.parametrize("write", [writers.npz, writers.npz_compressed, writers.recordio])
@settings(max_examples=40)
@given(data=st.data())
def test_a_changed_byte_never_gives_a_traceback(tmp_path_factory, write, data):
    folder, images = tmp_path_factory.mktemp("changed"), IMAGES[:3, :3, :3]
    write(folder, "train", images, np.arange(3))
    (path,) = folder.iterdir()
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        samples = list(open_dataset(path))
    except UsageError as error:
        assert path.name in str(error)
    else:
        # Only the archive has a checksum.
        assert write is writers.recordio or assert_holds(samples, images, range(3)) is None


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES.transpose(0, 3, 1, 2),
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2).reshape(12, -1),
        np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], 3),
        IMAGES.astype(">i4"),
        IMAGES.astype("float32"),
        IMAGES / 255,
        IMAGES / 127.5 - 1,
        (IMAGES - 120.0) / 60,
        IMAGES.astype("uint16") * 257,
    ],
)
def test_any_layout_and_range_of_pixels(tmp_path, stored):
    np.savez(tmp_path / "set.npz", images=stored, labels=LABELS)
    assert_holds(open_dataset(tmp_path / "set.npz"))


def test_splits_share_one_unusual_range(tmp_path):
    dim = IMAGES // 2
    arrays = {"x_train": (IMAGES - 120.0) / 60, "x_test": (dim - 120.0) / 60}
    np.savez(tmp_path / "set.npz", **arrays, y_train=LABELS, y_test=LABELS)
    assert_holds(both_splits(tmp_path)[1], dim)


@pytest.mark.parametrize(
    "stored",
    [LABELS[:, None], LABELS.astype("float32") + 1, np.eye(3)[LABELS], np.array([*"abc"])[LABELS]],
)
def test_any_form_of_labels(tmp_path, stored):
    np.savez(tmp_path / "set.npz", IMAGES, stored)
    assert_holds(open_dataset(tmp_path))


def test_hdf5_with_groups_and_encoded_images(tmp_path):
    with h5py.File(tmp_path / "set.hdf5", "w") as file:
        file["val/images"], file["val/labels"] = IMAGES[4:], [b"b"] * 4 + [b"c"] * 4
        file["train/labels"] = ["abc"[label] for label in LABELS]
        rows = file.create_dataset("train/images", (12,), h5py.vlen_dtype("uint8"))
        for index, image in enumerate(IMAGES):
            rows[index] = np.frombuffer(encoded(image), "uint8")
    train, validation = both_splits(tmp_path / "set.hdf5")
    assert_holds(train)
    assert_holds(validation, IMAGES[4:], LABELS[4:])


def test_a_validation_set_apart_is_numbered_like_the_training_set(tmp_path):
    writers.recordio(tmp_path, "train", IMAGES, LABELS)
    writers.npz(tmp_path, "other", IMAGES[4:], LABELS[4:])
    sets = [*splits.open_splits(tmp_path), splits.open_validation(tmp_path / "other.npz")]
    assert_holds(splits.align(sets)[1], IMAGES[4:], LABELS[4:])


def test_numbered_shards_are_joined_but_sizes_are_not(tmp_path):
    for shard in range(12):
        writers.recordio(tmp_path, f"train_{shard}", IMAGES[[shard]], LABELS[[shard]])
    assert_holds(open_dataset(tmp_path))
    (tmp_path / "set_train_11.rec").rename(tmp_path / "set_train_480.rec")
    with pytest.raises(UsageError, match="several data sets"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("write", [writers.cifar10, writers.cifar100, writers.recordio])
def test_gzipped_files(tmp_path, write):
    write(tmp_path, "train", IMAGES, LABELS)
    for path in list(tmp_path.iterdir()):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert_holds(open_dataset(tmp_path))


def test_class_folders_as_people_keep_them(tmp_path):
    rgb = IMAGES[0, :20, :10]
    grey, turned = rgb[..., 0], PIL.Image.Exif()
    turned[0x0112] = 6
    files = {
        "10/deep/er/a.PNG": encoded(np.dstack([rgb, np.full_like(grey, 255)])),
        "10/b.png": encoded(grey),
        "10/c.png": encoded(grey.astype("uint16") * 257),
        "9/d.jpg": encoded(np.ascontiguousarray(np.rot90(rgb)), exif=turned),
        "9/e.gif": encoded(grey, "GIF"),
        "9/._d.jpg": b"resource fork",
        "9/Thumbs.db": b"",
        "__MACOSX/9/x.jpg": b"",
        "notes/todo.txt": b"",
        "cover.png": encoded(grey),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "9" / "loop").symlink_to(tmp_path / "9")
    tripled = np.dstack([grey] * 3)
    dataset = open_dataset(tmp_path)
    assert_holds(dataset, [rgb, tripled, tripled, tripled, rgb], [0, 0, 1, 1, 1])
    assert dataset.names == ("9", "10")


def test_a_class_may_be_called_train(tmp_path):
    for name, image in zip(["bus", "car", "train/steam"], IMAGES, strict=False):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.png").write_bytes(encoded(image))
    assert_holds(open_dataset(tmp_path), IMAGES[:3], range(3))


def absurd_npz(folder):
    header = io.BytesIO()
    form = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 32, 32)}
    np.lib.format.write_array_header_1_0(header, form)
    with zipfile.ZipFile(folder / "set.npz", "w") as archive:
        for name in ("images.npy", "labels.npy"):
            archive.writestr(name, header.getvalue() + bytes(100))


def absurd_hdf5(folder):
    with h5py.File(folder / "set.h5", "w") as file:
        file.create_dataset("images", (10**11, 32, 32), "uint8", chunks=(1, 32, 32))
        file.create_dataset("labels", (10**11,), "uint8")


def absurd_png(folder):
    writers.class_folders(folder, "train", IMAGES, LABELS)
    png = bytearray(encoded(IMAGES[0]))
    png[16:24] = struct.pack(">II", 12_000, 12_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (folder / "train/class0/set.png").write_bytes(png)


def absurd_record(folder):
    (folder / "set.rec").write_bytes(writers.MAGIC + struct.pack("<I", 2**29 - 1) + bytes(100))


def absurd_labels(folder):
    record = struct.pack("<IfQQ", 2**32 - 1, 0, 0, 0) + encoded(IMAGES[0])
    (folder / "set.rec").write_bytes(writers.record_bytes(record))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "write", [absurd_npz, absurd_hdf5, absurd_png, absurd_record, absurd_labels]
)
def test_an_absurd_header_is_refused(tmp_path, write):
    write(tmp_path)
    with pytest.raises(UsageError, match=r"set\.\w+, offset \d+: .*claims"):
        list(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES, "labels": LABELS}, "holds pictures, labels. Name its two arrays"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "12 images, but 11 labels"),
        ({"images": IMAGES.astype(object), "labels": LABELS}, "pickled objects"),
        ({"images": IMAGES, "labels": LABELS - 1}, "the label -1 is not a class"),
        ({"images": IMAGES, "labels": LABELS * 10**9}, r"number 4: the label 1e\+09"),
        (
            {"images": np.where(LABELS > 1, np.nan, 0)[:, None], "labels": LABELS},
            "image 8 holds NaN",
        ),
    ],
)
def test_arrays_that_are_no_data_set(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        open_dataset(tmp_path)


def test_a_cifar_label_out_of_range(tmp_path):
    writers.cifar10(tmp_path, "train", IMAGES, np.where(np.arange(12) == 2, 77, LABELS))
    with pytest.raises(UsageError, match=r"data_batch_1\.bin, offset 6146: 77 is not a label"):
        open_dataset(tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    writers.hdf5(tmp_path, "train", IMAGES, LABELS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[hdf5\]'"):
        open_dataset(tmp_path)
