"""The IDX reader, the search of a folder, and the shipped sample."""

import gzip
import re
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradwire.data import SAMPLE, open_dataset
from gradwire.data.arrays import whole
from gradwire.data.idx import open_idx
from gradwire.errors import UsageError
from writers import CODES, both_splits, idx_bytes

IMAGES = np.arange(6 * 4 * 5, dtype="uint8").reshape(6, 4, 5)
LABELS = np.array([2, 0, 1, 1, 0, 2], dtype="uint8")
arrays = hnp.arrays(st.sampled_from(list(CODES)), hnp.array_shapes(max_dims=4, max_side=4))
prop = settings(deadline=None, max_examples=100)


def encode(array, packed=False):
    return gzip.compress(idx_bytes(array), mtime=0) if packed else idx_bytes(array)


def read_idx(path):
    array = whole(open_idx(path))
    return array.astype(array.dtype.newbyteorder("="))


def write_pair(folder, pattern="train-{role}-idx{n}-ubyte", images=IMAGES, labels=LABELS):
    for role, n, array in (("images", 3, images), ("labels", 1, labels)):
        path = folder / pattern.format(role=role, ROLE=role.upper(), n=n)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(array, packed=pattern.lower().endswith(".gz")))


def assert_clean(dataset):
    assert np.array_equal(torch.stack([image for image, _ in dataset]), IMAGES[:, None])
    assert [label for _, label in dataset] == LABELS.tolist()
    assert dataset.classes == 3


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "some-file"


def test_bytes_mean_what_the_format_says(file):
    file.write_bytes(bytes.fromhex("00000b02 00000001 00000002 0102 fffe"))
    assert read_idx(file).tolist() == [[258, -2]]


@prop
@given(arrays, st.booleans())
def test_any_array_comes_back(file, array, packed):
    file.write_bytes(encode(array, packed))
    np.testing.assert_array_equal(read_idx(file), array, strict=True)


@prop
@given(arrays, st.booleans(), st.data())
def test_a_cut_file_is_refused_with_name_and_offset(file, array, packed, data):
    whole = encode(array, packed)
    cut = data.draw(st.integers(0, len(whole) - 1))
    file.write_bytes(whole[:cut])
    offset = r"\d+" if packed else cut
    with pytest.raises(UsageError, match=rf"some-file, offset {offset}\b"):
        read_idx(file)


@prop
@given(arrays, st.data())
def test_a_changed_byte_in_an_archive_is_never_misread(file, array, data):
    damaged = bytearray(encode(array, packed=True))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(damaged)
    try:
        np.testing.assert_array_equal(read_idx(file), array)
    except UsageError as error:
        assert re.search(r"some-file, offset \d+", str(error))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_absurd_header_is_refused_without_allocating(file, pack):
    file.write_bytes(pack(struct.pack(">HBB3I", 0, 8, 3, 2**32 - 1, 28, 28) + bytes(20_000_000)))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="claims 4294967295 x 28 x 28"):
            read_idx(file)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"404: Not Found", "offset 0: .* not an IDX header"),
        (encode(LABELS) + b"\n", "offset 14: data follows"),
        (encode(LABELS[:0]), "offset 4: .* empty"),
    ],
)
def test_other_damage_is_named(file, content, message):
    file.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_idx(file)


@pytest.mark.parametrize(
    "pattern",
    [
        "train-{role}-idx{n}-ubyte",
        "train-{role}-idx{n}-ubyte.gz",
        "train-{role}.idx{n}-ubyte",
        "TRAIN-{ROLE}-IDX{n}-UBYTE.GZ",
        "train_{role}.idx",
        "{role}_train.gz",
        "{role}-idx{n}-ubyte",
        "emnist-letters-train-{role}-idx{n}-ubyte.gz",
        "FashionMNIST/raw/train-{role}-idx{n}-ubyte",
        "train-{role}-idx{n}-ubyte/train-{role}-idx{n}-ubyte",
    ],
)
def test_usual_spellings_among_stray_files(tmp_path, pattern):
    write_pair(tmp_path, pattern)
    strays = ["README", "labels", "._train-images-idx3-ubyte", "train-images-idx3-ubyte.gz.md5"]
    for stray in strays:
        (tmp_path / stray).write_text("not data")
    assert_clean(open_dataset(str(tmp_path)))


def test_a_folder_gives_its_training_set_and_a_file_its_own(tmp_path):
    write_pair(tmp_path)
    write_pair(tmp_path, "train-{role}-idx{n}-ubyte.gz")
    write_pair(tmp_path, "t10k-{role}-idx{n}-ubyte", IMAGES[:2], LABELS[:2])
    assert_clean(open_dataset(tmp_path))
    assert len(open_dataset(tmp_path / "t10k-images-idx3-ubyte")) == 2
    assert len(both_splits(tmp_path)[1]) == 2


def test_labels_from_one_are_shifted(tmp_path):
    write_pair(tmp_path, labels=LABELS + 1)
    assert_clean(open_dataset(tmp_path))
    assert open_dataset(tmp_path).first_label == 1


def test_a_test_set_without_class_zero_is_not_shifted(tmp_path):
    write_pair(tmp_path)
    write_pair(tmp_path, "t10k-{role}-idx{n}-ubyte", IMAGES[2:4], LABELS[2:4])
    assert both_splits(tmp_path)[1].labels.tolist() == [1, 1]


@pytest.mark.parametrize("axis", [1, 3])
def test_colour_images_come_as_chw(tmp_path, axis):
    write_pair(tmp_path, images=np.stack([IMAGES, IMAGES + 1, IMAGES + 2], axis))
    image, _ = open_dataset(tmp_path)[1]
    assert np.array_equal(image, [IMAGES[1], IMAGES[1] + 1, IMAGES[1] + 2])


def test_changing_a_sample_leaves_the_set_alone(tmp_path):
    write_pair(tmp_path)
    dataset = open_dataset(tmp_path)
    dataset[1][0].zero_()
    assert_clean(dataset)


def test_several_sets_need_a_choice(tmp_path):
    write_pair(tmp_path, "digits-train-{role}-idx{n}-ubyte")
    write_pair(tmp_path, "letters-train-{role}-idx{n}-ubyte", IMAGES[:2], LABELS[:2])
    with pytest.raises(UsageError, match=r"(?s)several data sets.*digits.*letters"):
        open_dataset(tmp_path)
    assert_clean(both_splits(tmp_path / "digits-train-images-idx3-ubyte")[0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": LABELS[:5]}, "has 6 images, but 5 labels"),
        ({"labels": IMAGES}, "not labels"),
        ({"images": LABELS}, "not images"),
        ({"labels": np.array([0, 1, -1, 0, 0, 0], "int32")}, "offset 16: the label -1"),
    ],
)
def test_arrays_that_are_no_data_set(tmp_path, arrays, message):
    write_pair(tmp_path, **arrays)
    with pytest.raises(UsageError, match=message):
        open_dataset(tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(UsageError, match="holds no data set"):
        open_dataset(tmp_path)
    write_pair(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(UsageError, match="train-images-idx3-ubyte has no file of labels"):
        open_dataset(tmp_path)


def test_the_sample_is_balanced_and_credited():
    train, validation = both_splits(SAMPLE)
    assert np.bincount(train.labels).tolist() == [500] * 10
    assert np.bincount(validation.labels).tolist() == [100] * 10
    assert train[0][0].shape == (1, 28, 28)
    assert "Zalando" in (SAMPLE / "LICENSE").read_text()
