"""Files that are not what they seem, that reach beyond themselves, or that pass a limit."""

import re

import h5py
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import writers
from gradwire import inputs
from gradwire.cli import main
from gradwire.data import open_dataset, splits
from gradwire.errors import UsageError

IMAGES, LABELS = writers.noise(12)
STAND_INS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:0f3a\nsize 9\n",
    "HTML page": "\n\n<!DOCTYPE html>\n<html><title>Sign in</title></html>\n",
}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.integers(4, 9),
)
def test_text_survives_any_encoding_and_block_size(text, encoding, size):
    content = f"ab{text}".encode(encoding)
    blocks = (content[at : at + size] for at in range(0, len(content), size))
    assert "".join(inputs.decode(blocks)) == f"ab{text}"


def _text(folder, split, *_):
    for side in ("de", "en"):
        (folder / f"{split}.{side}").write_text("ja\n")


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("write", [*writers.FORMATS, _text], ids=lambda write: write.__name__)
def test_a_failed_download_is_named(tmp_path, write, kind):
    write(tmp_path, "train", IMAGES, LABELS)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_text(STAND_INS[kind])
    with pytest.raises(UsageError, match=kind):
        open_dataset(tmp_path)


def _external_storage(file, folder):
    IMAGES.tofile(folder / "raw")
    places = [(folder / "raw", 0, IMAGES.nbytes)]
    file.create_dataset("images", IMAGES.shape, IMAGES.dtype, external=places)


def _link(file, folder):
    file["images"] = h5py.ExternalLink(folder / "other.h5", "images")


def _soft_link_through_a_link(file, folder):
    file["images"] = h5py.SoftLink("/way/images")
    file["way"] = h5py.ExternalLink(folder / "other.h5", "/")


def _virtual(file, folder):
    layout = h5py.VirtualLayout(IMAGES.shape, IMAGES.dtype)
    layout[:] = h5py.VirtualSource(str(folder / "other.h5"), "images", IMAGES.shape)
    file.create_virtual_dataset("images", layout)


@pytest.mark.parametrize("reach", [_external_storage, _link, _soft_link_through_a_link, _virtual])
def test_hdf5_may_not_read_other_files(tmp_path, reach):
    writers.hdf5(tmp_path, "other", IMAGES, LABELS)
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["labels"] = LABELS
        reach(file, tmp_path)
    with pytest.raises(UsageError, match="may not make gradwire read other files"):
        open_dataset(tmp_path / "set.h5")


def test_an_image_past_the_limit_of_a_side(tmp_path):
    writers.class_folders(tmp_path, "train", IMAGES, LABELS)
    PIL.Image.new("1", (1, 3_000_000)).save(tmp_path / f"train/class{LABELS[0]}/thin.png")
    with pytest.raises(UsageError, match=r"thin\.png, .* over 65,536 a side"):
        list(open_dataset(tmp_path))


@pytest.mark.parametrize("write", [writers.idx, writers.npz, writers.hdf5, writers.recordio])
def test_a_named_file_is_trained_on_though_it_is_called_a_test_set(tmp_path, write):
    write(tmp_path, "test", IMAGES, LABELS)
    (training,) = splits.open_splits(min(tmp_path.iterdir()))
    assert np.array_equal(training.labels, LABELS)
    with pytest.raises(UsageError, match="to train on a test set, name its file"):
        splits.open_splits(tmp_path)


def test_control_characters_in_a_path_are_escaped(tmp_path, capsys):
    path = tmp_path / "a\x1b[2J\nb\x9b.npz"
    path.write_bytes(b"PK\x03\x04")
    for words in (["train", "--data", str(path)], ["train", "--data", f"{path}x"]):
        assert main(words) == 2
        shown = capsys.readouterr().err
        assert r"a\x1b[2J\nb\x9b.npz" in shown and not re.search("[\x1b\x9b]", shown)
