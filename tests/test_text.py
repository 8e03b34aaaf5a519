"""Parallel text, as people save and name it."""

import gzip
import pickle
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.data import open_dataset, splits
from gradwire.errors import UsageError
from writers import both_splits

GERMAN, ENGLISH = "zwölf Äpfel\nein\u2028Haus\nja\n", "twelve apples\na house\nyes\n"
PAIRS = [("zwölf Äpfel", "twelve apples"), ("ein\u2028Haus", "a house"), ("ja", "yes")]
TABBED = "".join(f"{source}\t{target}\tCC-BY\n" for source, target in PAIRS)
SAVINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank end": lambda text: f"{text}\n \n".encode(),
    "spaces": lambda text: text.replace("\n", " \n ").encode(),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_any_way_of_saving(tmp_path, save):
    write(tmp_path, {"train.de": save(GERMAN), "train.en": ENGLISH, "pairs.tsv": save(TABBED)})
    assert list(pickle.loads(pickle.dumps(open_dataset(tmp_path)))) == PAIRS
    assert list(open_dataset(tmp_path / "pairs.tsv")) == PAIRS


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("train.src", "train.tgt"),
        ("TRAIN.SOURCE", "TRAIN.TARGET"),
        ("src-train.txt", "tgt-train.txt"),
        ("source.txt", "target.txt"),
        ("train.pt-en.pt", "train.pt-en.en"),
        ("train.tok.de.gz", "train.tok.en.gz"),
        ("train_de.txt", "train_en.txt"),
        ("corpus.de", "corpus.en"),
    ],
)
def test_usual_names_among_stray_files(tmp_path, source, target):
    strays = dict.fromkeys(["README.md", "LICENSE.txt", "vocab.de", "vocab.en", "train.py"], "x\n")
    assert list(open_dataset(write(tmp_path, {source: GERMAN, target: ENGLISH, **strays}))) == PAIRS


def test_a_named_file_is_the_source_and_its_validation_set_follows(tmp_path):
    files = {"train.de": GERMAN, "train.en": ENGLISH, "tst2012.de": "nein", "tst2012.en": "no"}
    write(tmp_path, files)
    assert list(both_splits(tmp_path)[1]) == [("nein", "no")]
    assert open_dataset(tmp_path / "train.en")[2] == ("yes", "ja")


@pytest.mark.parametrize(
    "name", ["{split}.{side}", "{split}.{pair}.{side}", "{pair}/{split}.{side}"]
)
def test_one_pair_among_several_languages(tmp_path, name):
    for split, pair in product(("train", "dev"), ("de-en", "fr-en")):
        for side in pair.split("-"):
            path = tmp_path / name.format(split=split, pair=pair, side=side)
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{split} {side}\n")
    with pytest.raises(UsageError, match="--languages"):
        open_dataset(tmp_path)
    sets = splits.open_splits(tmp_path, languages="EN,fr")
    assert list(map(list, sets)) == [[("train en", "train fr")], [("dev en", "dev fr")]]
    with pytest.raises(UsageError, match="no parallel text in en and it"):
        open_dataset(tmp_path, languages="en-it")
    with pytest.raises(UsageError, match="no pair of languages"):
        open_dataset(tmp_path, languages="en")


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_title_and_a_header_that_names_the_columns(tmp_path, quote):
    rows = [("id", "Target", "Source"), *(("7", target, source) for source, target in PAIRS)]
    lines = ("\t".join(quote + cell + quote for cell in row) + "\r\n" for row in rows)
    assert list(open_dataset(write(tmp_path, {"a.tsv": f"My corpus\n\n{''.join(lines)}"}))) == PAIRS


def test_only_a_spreadsheets_quotes_are_removed(tmp_path):
    write(tmp_path, {"a.tsv": 'ja\tyes\n"Ja!"\t"he said ""yes"""\n'})
    assert open_dataset(tmp_path)[1] == ('"Ja!"', 'he said "yes"')


@given(st.lists(st.tuples(*[st.text("aé \t\u2028", max_size=4)] * 2), max_size=6))
def test_lines_stay_in_step_around_empty_ones(tmp_path_factory, pairs):
    pairs = [*pairs, ("end", "end")]
    sides = ["".join(f"{line}\n" for line in side) for side in zip(*pairs, strict=True)]
    folder = write(tmp_path_factory.mktemp("text"), {"a.src": sides[0], "a.tgt": sides[1]})
    stripped = [(source.strip(" \t"), target.strip(" \t")) for source, target in pairs]
    assert list(open_dataset(folder)) == [pair for pair in stripped if all(pair)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.de": GERMAN, "a.en": "one\n"}, r"a\.en, offset 4: .* 1 lines, but a\.de has 3"),
        (
            {"a.de": GERMAN, "a.en": "one\ntwo\n\n\n"},
            r"a\.en, offset 10: .* 2 lines, but a\.de has 3",
        ),
        ({"a.de": "ja\nzwölf\nx".encode("latin-1"), "a.en": ENGLISH}, r"a\.de, offset 5: .*UTF-8"),
        ({"a.de": gzip.compress(GERMAN.encode())[:-9], "a.en": ENGLISH}, r"a\.de, offset \d+"),
        ({"a.tsv": "a\tb\nc\n"}, r"a\.tsv, offset 4: line 2 has 0 tabs"),
        ({"a.tsv": 'src\ttgt\n"a\tb"\tc\n'}, r"a\.tsv, offset 8: line 2 has 2 tabs"),
        ({"a.de": "", "a.en": ""}, "holds no pair"),
        (dict.fromkeys(["a.de", "a.en", "a.fr"], "x"), "over two languages.* --languages de-en"),
    ],
)
def test_damage_is_named(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(write(tmp_path, files))
