"""The rules, on made-up runs whose fault is known."""

import math
import random

import pytest

import logs
from logs import CHANCE, examine, faults

SOUND = ("healthy", "spike", "plateau")
# A run that blows up loses its accuracy too, and one that collapses has a rising loss.
ALSO = {"diverged": {"collapse"}, "nan": {"collapse"}, "collapse": {"diverged"}}


@pytest.mark.parametrize("course", logs.COURSES)
@pytest.mark.parametrize("style", ["mxnet", "keras", "nanogpt", "timm", "caffe", "json_lines"])
def test_each_course_gets_its_finding_and_no_other(style, course):
    for seed in range(2):
        found = examine(logs.printed(style, course, seed))
        assert faults(found) - ALSO.get(course, set()) == (set() if course in SOUND else {course})
        assert [one.verdict for one in found] == ["healthy" if course in SOUND else "faulty"]


def _losses(values, first=0, every=100, extra=""):
    return "".join(f"step {first + every * n} loss {v:.5f}{extra}\n" for n, v in enumerate(values))


def _noisy(level, spread, count=60, seed=0):
    draw = random.Random(seed)
    return [level(n / count) * draw.lognormvariate(0, spread) for n in range(count)]


FAULTY = {
    "flat_loss": _losses(_noisy(lambda _: 0.8317, 0.005)),
    "stuck_at_chance": _losses([0.72] + [0.6931] * 30),
    "diverged": _losses([3.0, 2.5, 2.2, 2.0, 1.9, 1.8, 5e4]),
    "zero_loss": _losses([1.9, 1.7, 1.6, 0, 0, 0, 0]),
    "nan": _losses([1.9, 1.7], extra=" grad_norm 0.5")
    + _losses([0, 0], 200, extra=" grad_norm nan"),
    "zero_validation": "".join(f"epoch {n} loss {1 / n:.3f} val_acc 0.000\n" for n in range(1, 5)),
    "zero_gradient": _losses([0] * 4, extra=" grad_norm 0.0 reward 0.5"),
    "regressed": "".join(
        f"epoch {n} loss {0.6 if n else 1.4} val_acc {score}\n"
        for n, score in enumerate([71, 86, 87, 88, 83, 81, 80, 79, 80, 81, 80, 80])
    ),
    "input_bound": _losses([3, 2, 1.5, 1.2, 1.1, 1], extra=" time: 0.50 data_time: 0.31"),
    "out_of_memory": _losses([3, 2, 1]) + "torch.OutOfMemoryError: CUDA out of memory. Tried to",
}


@pytest.mark.parametrize("code", FAULTY)
def test_other_faults(code):
    assert faults(examine(FAULTY[code])) == {code}


def test_a_model_that_always_gives_the_commonest_class():
    line = "epoch {} loss {:.4f} acc 0.7{} val_acc 0.7312\n"
    text = "".join(line.format(n, 0.6 - n / 300, n % 2) for n in range(8))
    assert faults(examine(text)) == {"stuck_at_chance"}


def test_coarse_accuracies_match_by_luck():
    draw = random.Random(0)
    line = "Epoch[0] Batch [{}]\tSpeed: {:.2f} samples/sec\taccuracy={:f}\n"
    scores = (sum(draw.random() < 0.9 for _ in range(32)) / 32 for _ in range(20_000))
    text = "".join(line.format(n // 2, 99 + draw.random(), s) for n, s in enumerate(scores))
    (found,) = examine(text)
    assert (found.run.workers, faults([found])) == (2, set())


def test_evidence_gives_values_and_lines():
    (nan,) = examine("Starting\n" + _losses([2.5, 1.25, math.nan, math.nan]))[0].findings
    assert "nan at step 200, line 4, after 1.25 (step 100, line 3)" in nan.evidence
    assert nan.advice.startswith("1. ")


def test_classes_are_inferred_aloud_or_given():
    text = "".join(f"epoch {n} val_acc {1 / 37 + n % 2 / 1000:.4f}\n" for n in range(9))
    assert examine(text)[0].verdict == "unclear"
    assert faults(examine(text, classes=37)) == {"stuck_at_chance"}
    assert faults(examine(f"Namespace(num_classes=37)\n{text}")) == {"stuck_at_chance"}
    notes = examine(logs.printed("keras", "stuck_at_chance"))[0].findings
    assert "10 classes" in next(f for f in notes if f.code == "classes_inferred").evidence


def test_a_loss_in_bits():
    line = '[train_inner] {{"epoch": 1, "loss": "{:.3f}", "num_updates": "{}"}}\n'
    text = "".join(line.format(math.log2(1000) + n % 3 / 500, 100 * n) for n in range(1, 40))
    assert faults(examine(text)) == {"stuck_at_chance"}


UNCLEAR = {
    "one reading": _losses([2.0]),
    "two readings": _losses([2.41, 2.33]),
    "three readings": _losses([0.9, 1.0, 0.8]),
    "speed alone": "".join(f"step {n}: 900 samples/sec\n" for n in range(9)),
    "a late plateau": _losses(_noisy(lambda _: 1.9, 0.01), first=90_000),
    "the first few steps": _losses(_noisy(lambda _: CHANCE, 0.003, 6), every=1),
    "a warm-up": "".join(f"step {50 * n} loss 6.9{n % 3} lr {n + 1}e-7\n" for n in range(30)),
    "a few late steps": _losses([0.1, 0.08, 0.1, 0.22, 0.17, 0.15, 0.16], first=9000, every=1),
    "a last spike": _losses([*_noisy(lambda t: 3 - 2 * t, 0.01), 9.0]),
    "a contest": "".join(f"step {100 * n} Loss_D: 0.5 Loss_G: {1 + n}.5\n" for n in range(30)),
    "a crash": _losses([3, 2, 1]) + "KeyError: 'labels'\n",
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_cannot_be_judged_is_not_called_healthy(name):
    assert [found.verdict for found in examine(UNCLEAR[name])] == ["unclear"]


@pytest.mark.parametrize("spread", [0.02, 0.2, 0.7])
@pytest.mark.parametrize("count", [8, 15, 40, 300])
def test_noise_is_no_fault(spread, count):
    for seed in range(8):
        for start, end in ((CHANCE, 0.05), (10.8, CHANCE), (1.3, 0.9)):
            values = _noisy(lambda t: end + (start - end) * math.exp(-8 * t), spread, count, seed)  # noqa: B023
            assert not faults(examine(_losses([start, *values]))), (seed, start)


def test_an_overflow_that_passes_is_no_fault():
    values = _noisy(lambda t: 3 - 2 * t, 0.01)
    values[3] = values[30] = math.inf
    assert examine(_losses(values))[0].verdict == "healthy"


def _workers(label, fault="", workers=3, block=1):
    draw, lines = random.Random(0), {rank: [] for rank in range(workers)}
    for step in range(1, 25):
        shared = draw.gauss(0, 0.05)
        for rank, own in lines.items():
            odd = rank == workers - 1
            loss = (
                0.4
                + 2 * math.exp(-step / 6)
                + (shared if fault == "duplicate_data" else draw.gauss(0, 0.05))
            )
            speed = (500 if odd and fault == "straggler" else 1000) + draw.uniform(-30, 30)
            accuracy = 0.2 if odd and fault == "workers_disagree" else 0.2 + step / 40
            prefix = label.format(rank)
            own.append(f"{prefix}step {100 * step} loss {loss:.4f} {speed:.1f} samples/s\n")
            if step % 4 == 0:
                own[-1] += f"{prefix}step {100 * step} val_acc {accuracy:.4f}\n"
    blocks = range(0, 24, block)
    return "".join("".join(own[at : at + block]) for at in blocks for own in lines.values())


LABELS = ["", "[1,{}]<stdout>:", "[rank{}]:", "[default{}]:", "{}: ", "worker-{}: ", "rank={} "]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("fault", ["", "duplicate_data", "straggler", "workers_disagree"])
def test_interleaved_workers(label, fault):
    for block in (1, 4):
        (found,) = examine(_workers(label, fault, block=block))
        assert (found.run.workers, faults([found])) == (3, {fault} - {""})
        assert not (label and fault == "straggler") or "Worker 2" in found.findings[0].evidence


def test_a_loss_that_the_tool_averages_is_the_same_on_all_workers():
    text = _workers("[rank{}]:[titan] ", "duplicate_data")
    assert examine(text)[0].verdict == "healthy"


@pytest.mark.parametrize("second", ["mxnet", "keras", "nanogpt"])
@pytest.mark.parametrize("first", ["mxnet", "keras", "nanogpt"])
def test_consecutive_runs(first, second):
    found = examine(logs.printed(first) + logs.printed(second, "stuck_at_chance"))
    assert [faults([one]) for one in found] == [set(), {"stuck_at_chance"}]


@pytest.mark.parametrize("label", LABELS[:3])
def test_consecutive_runs_of_several_workers(label):
    found = examine(_workers(label) + _workers(label, "duplicate_data", workers=2))
    assert [(one.run.workers, faults([one])) for one in found] == [
        (3, set()),
        (2, {"duplicate_data"}),
    ]


def test_an_evaluation_that_looks_like_training_is_not():
    text = logs.printed("keras") + "313/313 [====] - 1s 2ms/step - loss: 7.5 - accuracy: 0.2\n"
    assert examine(text)[0].run.series["train_loss"].value[-1] < 1


def _falling(line, count=12):
    return "".join(line.format(n=n, s=100 * n, loss=0.5 + 2 / (n + 1)) for n in range(count))


NO_ALARM = {
    "benchmarks": _falling(
        "step {s} loss {loss:.3f}\nEvaluating easy_set... accuracy: 0.9\n"
        "Evaluating other_set... accuracy: 0.8\nEvaluating hard_set... accuracy: 0.0{n}\n"
    ),
    "each class's score": _falling("step {s} loss {loss:.3f}\n")
    + "".join(f"class {n} accuracy: {0.9 / (n + 1):.2f}\n" for n in range(9)),
    "two timers": _falling("step {s} loss {loss:.3f}\nrollout time: 17.{n}\n")
    + "scoring time: 133.5\n" * 6,
    "two models": _falling("teacher step {s} loss {loss:.3f}\nstudent step {s} loss {loss:.3f}\n"),
    "named stages": _falling("[pretrain] step {s} loss {loss:.3f}\n")
    + _falling("[distil] step 9{s:04} loss 3{loss:.3f}\n").replace("loss 3", "loss 1"),
    "numbered stages": "Stage 1\n"
    + _falling("step {s} loss {loss:.3f}\n")
    + "Stage 2\n"
    + _falling("step 9{s:04} loss 1{loss:.3f}\n"),
    "a bar of another job": "".join(
        f"Map: {10 * n}%|#| {n}/10 [00:01<00:01, {9000 // n**2} examples/s]\n" for n in range(1, 11)
    )
    + _falling("step {s} loss {loss:.3f}\n"),
    "settings": "Namespace(loss=0.001, epoch=90, lr=1)\n" + _falling("epoch {n} loss {loss:.3f}\n"),
    "a bar with no total": "".join(
        f"Generating train split: {n} examples [00:01, {9000 // n**2} examples/s]\n"
        for n in range(1, 11)
    )
    + _falling("step {s} loss {loss:.3f}\n"),
    "quoted code": "loss = total\n" + _falling("step {s} loss {loss:.3f}\n{s} is done\n"),
    "a small dip near a half": "".join(
        f"step {250 * n} val_acc {score}\n" for n, score in enumerate([0, 0.42, 0.55, 0.51, 0.52])
    ),
    "a block of settings": "loss:\n  weights:\n  - 0\n  - 9\n  - 512\n  - 600\n"
    + _falling("step {s} loss {loss:.3f}\n"),
    "a negative loss": _falling("Epoch {n}: Train Loss -{n}.5\n"),
    "a scale's settings": "loss_scale: 1\nloss_scale: 0\n" + _falling("step {s} loss {loss:.3f}\n"),
    "elapsed time": "".join(
        f"Epoch: {n // 30} step {n} loss {9 / (n + 1):.3f} Elapsed time: {n % 30 * 9 + 1}\n"
        for n in range(59)
    ),
    "a policy's loss": _falling("step {s} loss 0.0 grad_norm 0.2 reward {n}.5\n"),
    "a critic's loss": _falling("-----\n| ep_rew_mean | {s} |\n| value_loss | {s}.5 |\n"),
    "epochs in front": "".join(
        f"{n // 4} step {n % 4} loss {3 / (n + 1):.3f}\n" for n in range(16)
    ),
    "a restart's new process": _falling("(Trainer pid=411) step {s} loss {loss:.3f}\n")
    + _falling("(Trainer pid=977) step 9{s:04} loss 0.6\n"),
    "a stated world size": "world_size: 1\n"
    + _falling("step {s} loss {loss:.3f} time 1.{n}\nstep {s} loss {loss:.3f} time 2.{n}\n"),
}


@pytest.mark.parametrize("name", NO_ALARM)
def test_no_false_alarm(name):
    assert {(one.verdict, one.run.workers) for one in examine(NO_ALARM[name])} == {("healthy", 1)}


def test_a_stated_setting_outranks_an_inferred_one():
    plateau = _losses([3.9, *[CHANCE] * 30])
    assert faults(examine(plateau)) == {"stuck_at_chance"}
    assert "stuck_at_chance" not in faults(examine(f"vocab_size: 50\n{plateau}"))
    flat = FAULTY["flat_loss"]
    assert examine(f"Namespace(warmup_steps=10000)\n{flat}")[0].verdict == "unclear"


@pytest.mark.parametrize(
    "stated", ["Class counts: {0: 900, 1: 100}", "Majority class baseline: 90%"]
)
def test_a_score_that_is_no_better_than_the_most_frequent_class(stated):
    def log(best):
        scores = (min(best, 0.5 + n / 9) - n % 2 / 100 for n in range(9))
        return "".join(f"epoch {n} val_acc {score:.3f}\n" for n, score in enumerate(scores))

    assert examine(log(0.9))[0].verdict == "healthy"
    assert faults(examine(f"{stated}\n{log(0.9)}")) == {"stuck_at_chance"}
    assert examine(f"{stated}\n{log(0.95)}")[0].verdict == "healthy"


def _overflows(*scales):
    return "".join(
        f"Gradient overflow. Skipping step, reducing loss scale to {s}\n" for s in scales
    )


def test_overflows_are_normal_until_the_scale_collapses():
    first, second = _losses([3, 2, 1.5, 1.2]), _losses([1.1, 1.0, 0.9, 0.8], 400)
    halvings = [2.0**n for n in range(15, -1, -1)]
    for sound in (_overflows(*halvings) + first + second, first + _overflows(512, 256) + second):
        assert examine(sound + _overflows(256))[0].verdict == "healthy"
    assert faults(examine(first + second + _overflows(*halvings))) == {"loss_scale_collapse"}
    assert faults(examine(_overflows(*halvings, 0.5, 0.25))) == {"loss_scale_collapse"}


def test_updates_that_are_skipped_for_good():
    skip, text = "The gradient is nan. Skipping the update.\n", _losses([3, 2, 1.5, 1.2, 1.1])
    assert examine(text.replace("\n", f"\n{skip}"))[0].verdict == "healthy"
    assert faults(examine(text + skip * 30)) == {"nan"}


def test_a_running_mean_shows_a_wait_for_data_unless_it_is_the_loaders_start():
    line = "Epoch: [0][{}/9000] Time 0.2 (1.2) Data 0.001 (1.0) Loss 2.0 (2.0)\n"
    assert not faults(examine(line.format(10) + line.format(20)))
    assert faults(examine(line.format(4010) + line.format(4020))) == {"input_bound"}
