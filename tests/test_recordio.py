"""RecordIO, against files that MXNet wrote."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradwire.data import RecordIO, open_dataset
from gradwire.errors import UsageError
from writers import MAGIC, record_bytes

FOLDER = Path(__file__).parent / "fixtures" / "recordio"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())["files"]
records = st.lists(st.lists(st.just(MAGIC) | st.binary(max_size=8)).map(b"".join), min_size=1)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("rec") / "some.rec"


@pytest.mark.parametrize("stem", EXPECTED)
def test_records_are_mxnets_with_or_without_an_index(tmp_path, stem):
    wanted = [record["record_sha256"] for record in EXPECTED[stem]["records"]]
    for path in (FOLDER / f"{stem}.rec", shutil.copy(FOLDER / f"{stem}.rec", tmp_path)):
        found = RecordIO(path)
        assert [sha256(record).hexdigest() for record in found] == wanted
        assert found[-2:] == [found[len(wanted) - 2], found[-1]]


@pytest.mark.parametrize("stem", [stem for stem in EXPECTED if EXPECTED[stem]["has_header"]])
def test_images_and_labels_are_mxnets(stem):
    dataset = open_dataset(FOLDER / f"{stem}.rec")
    for (image, label), record in zip(dataset, EXPECTED[stem]["records"], strict=True):
        pixels = image.permute(1, 2, 0)
        assert list(pixels.shape) == record["shape"]
        assert pixels.float().mean((0, 1)).tolist() == pytest.approx(record["channel_means"], abs=1)
        if record["format"] == "png":
            assert sha256(pixels.numpy().tobytes()).hexdigest() == record["pixels_sha256"]
        assert torch.as_tensor(label).tolist() == record["label"]


@given(records)
def test_any_records_come_back(file, written):
    file.write_bytes(b"".join(map(record_bytes, written)))
    assert list(RecordIO(file)) == written


@given(records, st.data())
def test_a_cut_within_a_record_names_where_a_part_starts(file, written, data):
    whole, last = b"".join(map(record_bytes, written)), len(record_bytes(written[-1]))
    file.write_bytes(whole[: -data.draw(st.integers(1, last - 1))])
    with pytest.raises(UsageError, match=r"some\.rec, offset \d+") as caught:
        RecordIO(file)
    offset = int(str(caught.value).split("offset ")[1].split(":")[0])
    assert offset >= len(whole) - last
    assert whole[offset:].startswith(MAGIC)


def test_an_index_shows_a_cut_between_records_and_a_mix_up(tmp_path):
    content, path = (FOLDER / "single.rec").read_bytes(), tmp_path / "a.rec"
    index = (FOLDER / "single.idx").read_text().replace("\n", "\r\n")
    (tmp_path / "a.idx").write_text(index, encoding="utf-8-sig")
    path.write_bytes(content)
    assert len(RecordIO(path)) == 8
    path.write_bytes(content[:1260])
    with pytest.raises(UsageError, match=r"a\.rec, offset 1260: the file ends"):
        RecordIO(path)
    shutil.copy(FOLDER / "multi.rec", path)
    with pytest.raises(UsageError, match=r"a\.idx lists offset 812"):
        RecordIO(path)


def test_a_corrupt_image_is_named_by_its_record(tmp_path):
    content = bytearray((FOLDER / "single.rec").read_bytes())
    content[812 + 32 : 812 + 36] = b"oops"
    (tmp_path / "a.rec").write_bytes(content)
    with pytest.raises(UsageError, match=r"a\.rec, offset 812: in record 1, the image starts"):
        open_dataset(tmp_path)[1]
