"""The readers: every format, files as people save them, and nonsense."""

import codecs
import gzip
import json
import math
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logs
from gradwire.doctor import diagnosis, page, terminal
from gradwire.doctor.diagnosis import facts
from gradwire.doctor.reading import cleaning, scan, sources

*_, (_, END) = logs.epochs("healthy")
TABLES = ("csv", "long_csv", "markdown", "fastai", "huggingface_notebook")
fuzz = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def _facts(text):
    (found,) = logs.examine(text)
    return facts(found.run)


def _saved(path, content):
    path.write_bytes(content)
    return [facts(found.run) for found in diagnosis.examine([str(path)]) if found.run.series]


@pytest.mark.parametrize("style", logs.STYLES)
def test_each_format_gives_the_values_that_were_printed(style):
    text, templates = logs.printed(style), "".join(logs.STYLES[style])
    found = _facts(text)
    assert found["workers"] == 1
    assert found["last_train_loss"] == pytest.approx(END.loss, abs=6e-4)
    assert "{vl" not in templates or found["last_val_loss"] == pytest.approx(END.vl, abs=6e-4)
    assert "{va" not in templates or found["last_val_accuracy"] == pytest.approx(END.va, abs=6e-4)
    if "{speed" in templates:
        assert found["last_samples_per_sec"] == pytest.approx(END.speed, abs=0.6)
    if style not in (*TABLES, "huggingface"):
        assert _facts(text.replace("\n", " ")) == found


def test_a_trainer_state_is_read_whole_compact_or_cut_off():
    text = logs.trainer_state("healthy")
    expected = {"last_train_loss": END.loss, "last_val_loss": END.vl, "last_val_accuracy": END.va}
    for form in (text, json.dumps(json.loads(text)), text[: text.index('"train_runtime"')]):
        assert {name: _facts(form)[name] for name in expected} == pytest.approx(expected)
    loss = logs.examine(text)[0].run.series["train_loss"]
    assert '"loss"' in text.splitlines()[loss.line[3] + 2]


def test_lists_of_values_in_json():
    text = json.dumps({"loss": [2.0, 1.0, 0.7, 0.5], "val_accuracy": [0.5, 0.8]})
    for form in (text, f"```json\n{text}\n```", re.sub(r"\d\.\d", r'"\g<0>"', text)):
        found = _facts(form)
        assert (found["last_train_loss"], found["first_val_accuracy"]) == (0.5, 0.5)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: ("Entraînement n° 3\n" + text).encode("cp1252"),
    "rotated": lambda text: bytes(9000) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "unfinished gzip": lambda text: gzip.compress(text.encode())[:-8],
    "title": lambda text: ("Results of run 7, with loss and accuracy\n\n" + text).encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last break": lambda text: text.rstrip().encode(),
    "prose": lambda text: (
        "Hi, my loss is 9.9 at epoch 50 but I don't know why. Validation accuracy stays at 0.1 "
        f"when I use lr=0.5:\n```\n{text}```\nI expected accuracy 0.99 by step 3. Is this normal?"
    ).encode(),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("style", ["mxnet", "keras", "csv", "json_lines"])
def test_files_as_people_save_them(tmp_path, style, way):
    text = logs.printed(style)
    assert _saved(tmp_path / "log", SAVED[way](text)) == [_facts(text)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "".join(f"> {line}\n" for line in text.splitlines()),
        lambda text: text.replace("\t", "#011"),
        lambda text: text.replace("\t", "    ").replace(" ", "\u00a0"),
        lambda text: text.replace("accuracy", "\x1b[32maccuracy\x1b[0m"),
        lambda text: "".join(2 * line for line in text.splitlines(keepends=True)),
        lambda text: text.replace("\taccuracy", "\naccuracy").replace("entropy=", "entropy=\n"),
        lambda text: json.dumps(text),
        lambda text: re.sub(r"(?m)^", "2026-01-02T03:04:05.678Z [rank0]: ", text),
    ],
)
def test_pasting(change):
    text = logs.printed("mxnet")
    assert _facts(change(text)) == _facts(text)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: re.sub(r";(\d)(\d00);", r";\1.\2;", text.replace(",", ";").replace(".", ",")),
        lambda text: re.sub(r",(\d)(\d00),", r",\1 \2,", text),
        lambda text: re.sub(r"[^\t\n]+", r'"\g<0>"', text.replace(",", "\t")),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', text),
        lambda text: text.replace(",", " , ").upper(),
        lambda text: re.sub(r"(?m),+$", "", text),
        lambda text: text.replace(",,", ",N/A,"),
    ],
)
def test_dialects_of_csv(change):
    text = logs.printed("csv")
    assert _facts(change(text)) == _facts(text)


def test_quoted_titles_with_spaces():
    text = logs.printed("huggingface_notebook").partition("\n")[2]
    assert _facts(re.sub(r"[^\t\n]+", r'"\g<0>"', text)) == _facts(text)


def test_a_giant_line_gives_the_same_series(monkeypatch):
    monkeypatch.setattr(cleaning, "_CHUNK", 1 << 16)
    text = "".join(
        f"step {n} loss {3 / (1 + n / 900):.4f} acc {n / 9000:.3f}\n" for n in range(8000)
    )
    runs = [logs.examine(form)[0].run for form in (text, text.replace("\n", " "))]
    for name in ("train_loss", "train_accuracy"):
        assert np.array_equal(runs[0].series[name].value, runs[1].series[name].value)
        assert np.array_equal(runs[1].series[name].step, np.arange(8000))
    assert np.array_equal(runs[0].series["train_loss"].line, np.arange(1, 8001))


def test_file_names_and_hashes_do_not_use_up_the_time(monkeypatch):
    monkeypatch.setattr(scan, "SHAPE_BYTES", 20_000)
    draw = random.Random(0)
    line = "step {} id {:032x} file a{:x}.jpg loss {:.3f}\n"
    text = "".join(line.format(n, draw.getrandbits(128), n, 2 - n / 4000) for n in range(4000))
    (found,) = logs.examine(text)
    assert (found.verdict, len(found.run.series["train_loss"].value)) == ("healthy", 4000)


def test_a_log_that_is_read_in_part_is_not_called_healthy(monkeypatch):
    monkeypatch.setattr(scan, "SHAPE_BYTES", 2000)
    text = "".join(f"step {n} {'x' * n} loss {2 - n / 60:.3f}\n" for n in range(100))
    (found,) = logs.examine(text)
    assert found.verdict == "unclear" and "partly_read" in [f.code for f in found.findings]


def test_the_limit_holds_for_files_and_for_what_gzip_unpacks(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LIMIT_BYTES", 1 << 20)
    for content in (b"x" * (2 << 20), gzip.compress(b"x" * (9 << 20))):
        (tmp_path / "log").write_bytes(content)
        assert "limit of 1 MiB" in diagnosis.examine([str(tmp_path / "log")])[0].summary


def test_a_very_long_log_is_thinned_around_what_matters(monkeypatch):
    monkeypatch.setattr(cleaning, "_CHUNK", 1 << 16)
    draw = random.Random(0)

    def run(losses):
        return "".join(
            f"[rank{rank}]: step {n} loss {loss + draw.random() / 9:.4f}\n"
            + f"step {n} val_acc {n / 9000:.4f}\n" * (n % 500 == 0 and rank == 0)
            for n, loss in enumerate(losses)
            for rank in range(2)
        )

    falling = [3 / (1 + n / 900) for n in range(6000)]
    text = run([*falling[:3001], 50, *falling[3002:]]) + run(falling[:4321] + [math.nan] * 1000)
    whole = logs.examine(text)
    monkeypatch.setattr(scan, "MOST_NUMBERS", 4000)
    thinned = logs.examine(text)
    assert [one.verdict for one in thinned] == ["healthy", "faulty"]
    assert [facts(one.run) for one in thinned] == [facts(one.run) for one in whole]
    assert "at step 4,321," in thinned[1].findings[0].evidence
    assert len(thinned[0].run.series["train_loss"].value) < 3000
    assert "thinned" in [found.code for found in thinned[0].findings]


def test_a_resumed_writer_takes_back_only_its_own_folders_steps(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for folder, purge, steps in (("val", None, 9), ("train", None, 9), ("train", 4, 6)):
        with SummaryWriter(tmp_path / folder, purge_step=purge) as writer:
            for step in range(purge or 0, steps):
                writer.add_scalar("loss", 9 - step, step)
    series = diagnosis.examine([str(tmp_path)])[0].run.series
    assert (len(series["val_loss"].value), len(series["train_loss"].value)) == (9, 6)
    (events,) = (tmp_path / "val").iterdir()
    content = events.read_bytes()
    (tmp_path / "packed").write_bytes(gzip.compress(content))
    events.write_bytes(content[:200] + b"?" + content[201:])
    packed, damaged = diagnosis.examine([str(tmp_path / "packed"), str(events)])
    assert (packed.verdict, damaged.verdict) == ("healthy", "unclear")


ULTRALYTICS = {
    "v5": (
        "     Epoch   gpu_mem       box       obj       cls    labels  img_size\n"
        "      {e}/9     1.91G     9.000    0.0500    0.0100        31       640:  50%|#| 1/2\r"
        "      {e}/9     1.91G    {loss:.4f}    0.0500    0.0100        31       640: 100%|#| 2/2\n"
        "     Class     Images     Labels      P      R     mAP@.5 mAP@.5:.95: 100%|#| 2/2\n"
        "       all        128        929    0.7    0.6       0.99     {score:.3f}\n"
    ),
    "v8": (
        "      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size\n"
        "      {e}/9      2.6G     {loss:.4f}      1.5      1.2    217   640: 100% ━━━━ 8/8 2it/s\n"
        "      Class   Images  Instances   Box(P     R   mAP50  mAP50-95): 100% ━━━━ 4/4 2it/s\n"
        "        all      128        929     0.7   0.6    0.99      {score:.3f}\n"
        "     person       61        254     0.1   0.1    0.01      0.001\n"
    ),
    "v5 csv": "   epoch, train/box_loss, metrics/mAP_0.5,metrics/mAP_0.5:0.95\n"
    "   {e}, {loss:.4f}, 0.99, {score:.3f}\n",
    "v8 csv": "epoch,train/box_loss,metrics/mAP50(B),metrics/mAP50-95(B)\n"
    "{e},{loss:.4f},0.99,{score:.3f}\n",
}


@pytest.mark.parametrize("style", ULTRALYTICS)
def test_the_tables_of_ultralytics(style):
    losses, scores = [2.0, 1.0, 0.8, 0.5], [0.1, 0.3, 0.4, 0.45]
    rows = enumerate(zip(losses, scores, strict=True))
    text = "".join(ULTRALYTICS[style].format(e=e, loss=v, score=s) for e, (v, s) in rows)
    (found,) = logs.examine(text)
    assert found.run.series["train_loss"].value.tolist() == losses
    assert found.run.series["val_map"].value.tolist() == scores


def test_event_files(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    one, train, validation = (
        SummaryWriter(tmp_path / n) for n in ("one", "two/train", "two/validation")
    )
    with one, train, validation:
        for batches, end in logs.epochs("overfitting"):
            for batch in batches:
                one.add_scalar("Loss/train", batch.loss, batch.s)
                train.add_scalar("loss", batch.loss, batch.s, new_style=True)
            one.add_scalar("Loss/test", end.vl, end.s)
            one.add_histogram("weights", np.arange(3), end.s)
            validation.add_scalar("loss", end.vl, end.s)
    (events,) = (tmp_path / "one").iterdir()
    events.write_bytes(events.read_bytes() + b"\x40\0\0")
    found = diagnosis.examine([str(tmp_path), str(events)])
    assert [logs.faults([one]) for one in found] == [{"overfitting"}] * 3
    for one in found:
        assert facts(one.run)["last_val_loss"] == pytest.approx(end.vl)


@fuzz
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=30), st.sampled_from("fegEr"))
def test_numbers_parse_as_python_parses_them(values, spec):
    printed = [repr(v) if spec == "r" or abs(v) > 1e20 else format(v, spec) for v in values]
    text = "".join(f"step {n} loss: {value}\n" for n, value in enumerate(printed))
    assert logs.examine(text)[0].run.series["train_loss"].value.tolist() == list(
        map(float, printed)
    )


def _survives(text):
    found = logs.examine(text)
    json.dumps(list(map(diagnosis.as_json, found)), allow_nan=False)
    assert "\x1b" not in terminal.report(found)
    assert "<script" not in page.report(found)


WORDS = re.split(
    " ",
    "loss val_loss acc val acc= Epoch step iter batch Test: lr time: ppl rank [rank1]: nan inf -1 "
    "0 1 2 0.5 2.3026 1e308 1e999 7,034 3/4 0/0 samples/sec it/s % ( ) [ ] { } , ; | = : \n \n \n "
    "\r \t 12:00:01 <script> \x1b[ mAP top1 energy mem classes RuntimeError: \x08 "
    "reward stage loss_scale overflow skipping Traceback Killed data 9%| all class_counts (J):",
)


@pytest.mark.filterwarnings("error")
@fuzz
@given(st.lists(st.sampled_from(WORDS), max_size=120), st.integers(1, 9))
def test_nonsense_never_raises(words, times):
    _survives(" ".join(words) * times)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("style", logs.STYLES)
def test_damaged_logs_never_raise(style):
    draw = random.Random(style)
    for course in draw.sample(sorted(logs.COURSES), 3):
        parts = re.split(r"(\d[\d.]*|\n)", logs.printed(style, course))
        parts = parts[: draw.randrange(1, len(parts))]
        for _ in range(draw.choice([1, 10, 100])):
            parts[draw.randrange(len(parts))] = draw.choice(WORDS)
        _survives("".join(parts))
