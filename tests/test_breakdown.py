"""Where a step's time goes: real ranks with planted delays, and the rules on made-up times."""

import json
import re
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradwire
from gradwire import timeline
from gradwire.cli import main
from gradwire.doctor import page
from gradwire.health import remedies, timer
from gradwire.health.breakdown import KEY, PARTS, Remedy
from gradwire.health.timesheet import Timesheet
from gradwire.health.vitals import Times
from gradwire.timeline import Phase, Span
from oracle import CLASS
from pauses import DELAY, check_each_part, planted


@pytest.mark.parametrize(
    ("size", "mode"),
    [
        *((1, mode) for mode in ("auto", CLASS + "auto")),
        *((2, mode) for mode in ("sliced", "optimizer", "gradients/sliced", "async")),
        *((2, CLASS + mode) for mode in ("inline", "weights/sliced")),
    ],
)
def test_each_delay_is_found_in_its_own_part(ranks, size, mode):
    check_each_part(ranks, size, mode, "cpu")


@pytest.mark.parametrize(
    ("size", "mode"), [(1, "auto"), (2, CLASS + "baseline"), (2, "gradients/sliced")]
)
def test_a_slow_optimizer_is_the_update(ranks, size, mode):
    for own in ranks.run(planted, size, mode, "cpu", {"update": 2})[0].breakdown.ranks:
        assert own.update_seconds > 2 * DELAY > own.input_seconds, own


@pytest.mark.parametrize("mode", ["baseline", "gradients/sliced"])
def test_ranks_wait_for_the_slow_one_and_not_for_the_link(ranks, mode):
    found = ranks.run(planted, 3, mode, "cpu", {"last rank": 8})[0].breakdown
    *others, slow = found.ranks
    assert all(own.rank_wait_seconds > 4 * DELAY > own.link_wait_seconds for own in others), found
    assert slow.rank_wait_seconds == 0
    assert "Make rank 2 as fast as the others" in [remedy.action for remedy in found.remedies]


def compiled(group, whole_step):
    graphs, model = [], nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].register_forward_hook(lambda *_: None)
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    net = torch.compile((lambda x: model(x)) if whole_step else model, **options)
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = gradwire.DistributedOptimizer(sgd, model, process_group=group)
    for step in range(1, 11):
        time.sleep(DELAY * timer.is_timed(step))
        net(torch.randn(4, 8)).sum().backward()
        optimizer.step()
    return len(graphs), optimizer.stats().breakdown.ranks[0]


def test_compiled_code_is_timed_and_not_compiled_again(ranks):
    graphs, own = ranks.run(compiled, 2, False)[0]
    assert graphs == 1 and own.input_seconds >= DELAY
    graphs, own = ranks.run(compiled, 2, True)[0]
    assert graphs == 1 and own.input_seconds is None and own.forward_seconds >= DELAY


def patches(group, ending):
    def state():
        return nn.Module._call_impl, torch.autograd._engine_run_backward

    before, seen, model = state(), [], nn.Linear(2, 2)
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = gradwire.DistributedOptimizer(sgd, model, process_group=group)
    for _ in range(6):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        seen.append(state() != before)
    if ending == "closed":
        optimizer.close()
    elif ending == "dropped":
        del optimizer
    else:
        for _ in range(timeline._MOST_MARKS // 2):
            model(torch.ones(2))
    return seen, state() == before


@pytest.mark.parametrize("ending", ["closed", "dropped", "evaluates"])
def test_torch_is_patched_only_while_a_step_is_timed(ranks, ending):
    assert ranks.run(patches, 1, ending) == [([False, False, False, True, False, True], True)]


def test_timed_steps_meet_every_phase_of_a_loader_that_stalls_in_turns():
    timed = [step for step in range(100, 700) if timer.is_timed(step)]
    assert len(timed) == pytest.approx(600 / 8, abs=2)
    for workers in (2, 3, 4, 8):
        assert {step % workers for step in timed} == set(range(workers))


def spans(text):
    words = text.split()
    return [Span(Phase[a.upper()], float(b)) for a, b in zip(words[::2], words[1::2], strict=True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            # A deferred update, a heavy loss, and clipping.
            "script 1 forward 2 wait 4 forward 0 update 8 forward 2 script 16 loss_backward 20 "
            "backward 12 script 64 step 128",
            Times(early_input=1, forward=20, waited=4, update=200, backward=32),
        ),
        (
            # A teacher, code between the models, and loading after a light loss.
            "script 1 forward 2 script 4 forward 8 script 50 loss_backward 1 backward 9 step 3",
            Times(early_input=1, forward=16, late_input=48, backward=10, update=3),
        ),
        (
            # Accumulation, and then a closure.
            "script 5 forward 1 script 0 loss_backward 1 script 5 step 0 forward 1 step 7 "
            "loss_backward 1 step 2",
            Times(early_input=10, forward=9, backward=2, update=2),
        ),
    ],
)
def test_the_scripts_own_time_goes_by_its_neighbours(text, expected):
    assert timer.split(spans(text), saw_forward=True) == expected


def sheet(*steps):
    found = Timesheet(0, compressible=True)
    for number, step in enumerate(steps):
        # The second rank's GPU reports a round later.
        found.hear([step[0]._replace(step=number), Times()])
        found.hear([Times(), step[1]._replace(step=number)])
    return found


def test_waits_overlap_and_gains_follow_from_all_ranks_times():
    quick = Times(forward=1, backward=2, waited=5, transfer=7, bytes_sent=10)
    slow = Times(early_input=3, forward=1, backward=2, waited=2, transfer=4, bytes_sent=10)
    validating = [times._replace(forward=100) for times in (quick, slow)]
    found = sheet([quick, slow], validating, [quick, slow]).breakdown()
    assert found.timed_steps == 2 and [own.seconds for own in found.ranks] == [8, 8]
    waits = [(own.link_wait_seconds, own.rank_wait_seconds, own.overlap) for own in found.ranks]
    assert waits == [(2, 3, 0), (2, 0, 0.5)]
    gains = {remedy.action.split()[0]: remedy.gain for remedy in found.remedies}
    seconds = {"Load": 5, "Make": 5, "Use": 6.2, "Double": 7, "Pass": 7}
    assert gains == {name: round(8 / each, 2) for name, each in seconds.items()}
    planned = remedies.predict(found.ranks, 4, [Remedy("Planned", 3.0)], compressible=True)
    assert [remedy.action.split()[0] for remedy in planned] == ["Planned", "Load", "Make"]


def test_readings_and_tensorboard_have_the_breakdown(tmp_path):
    # Input is not timed once an earlier test has compiled anything.
    torch.compiler.reset()
    model = nn.Linear(2, 2)
    optimizer = gradwire.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    with gradwire.Speedometer(tmp_path, every=3, tensorboard=True, quiet=True) as meter:
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            meter.update(1, loss=1.0)
    expected = optimizer.stats().breakdown
    first, second = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert KEY not in first and second[KEY] == json.loads(json.dumps(asdict(expected)))
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for part in PARTS:
        (event,) = board.Scalars(f"breakdown/{part}/rank0")
        assert (event.step, event.value) == (6, pytest.approx(getattr(expected.ranks[0], part)))


STORED = Path(__file__).parent / "fixtures" / "metrics-breakdown-v2.jsonl"


def doctor(capsys, folder, text):
    """What it says of a run's metrics as JSON, and its page."""
    (folder / "metrics.jsonl").write_text(text)
    assert main(["doctor", str(folder), "--json", "--html", str(folder / "page.html")]) == 0
    return json.loads(capsys.readouterr().out)["runs"][0], (folder / "page.html").read_text()


def test_the_doctor_draws_the_last_breakdown_and_takes_no_reading_from_it(capsys, tmp_path):
    records = list(map(json.loads, STORED.read_text().splitlines()))
    found, drawn = doctor(capsys, tmp_path, STORED.read_text())
    last = records[1][KEY]
    assert found.pop("breakdown") == last
    plain = "".join(json.dumps({k: v for k, v in r.items() if k != KEY}) + "\n" for r in records)
    assert found == doctor(capsys, tmp_path, plain)[0]
    bars = re.findall(r'class="bar".*?</div>', drawn)
    longest = max(sum(own[part] for part in PARTS) for own in last["ranks"])
    for bar, own in zip(bars, last["ranks"], strict=True):
        widths = [float(each) for each in re.findall(r"width:([\d.]+)%", bar)]
        expected = [100 * own[part] / longest for part in PARTS if own[part]]
        assert widths == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"rank": 1', '"rank": "<b>"'), ('"overlap"', '"other"'), ('"ranks": [', '"ranks": ')],
)
def test_a_damaged_breakdown_is_left_out(capsys, tmp_path, old, new):
    found, drawn = doctor(capsys, tmp_path, STORED.read_text().replace(old, new))
    assert (
        "breakdown" not in found
        and "Where did" not in drawn
        and "last_train_loss" in found["facts"]
    )


def test_a_line_that_was_cut_short_leaves_the_breakdown_before_it(capsys, tmp_path):
    first, second, _ = STORED.read_text().splitlines(keepends=True)
    found, _ = doctor(capsys, tmp_path, first + second[:-50])
    assert found["breakdown"] == json.loads(first)[KEY]


def test_a_large_jobs_page_has_its_slowest_rank_and_keeps_text_as_text():
    times = [Times(step=1, forward=1, waited=2)] * 100
    times[57] = Times(step=1, forward=3)
    (found := Timesheet(0, compressible=False)).hear(times)
    drawn = page.live_report("<script>.py", [], found.breakdown(), ["<img>"])
    assert drawn.count('class="bar"') == 32 and "Rank 57<" in drawn
    assert "Make rank 57 as fast as the others</td><td>3.00 x" in drawn
    assert "<script>" not in drawn and "<img>" not in drawn
