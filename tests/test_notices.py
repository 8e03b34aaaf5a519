"""The log lines: one for the plan, and one for each way in which a script loses the overlap."""

import copy
import inspect
import logging
import re

import pytest
import torch
from torch import nn

from oracle import Job, forced, loss_of, mlp, sgd
from ranks import logged

HABITS = {}


def habit(*words):
    """A loop's body between backward and the next forward, with words of its one warning."""
    return lambda body: HABITS.setdefault(body.__name__, (body, words))


@habit()
def clipping_and_a_kept_checkpoint(model, optimizer, kept, step):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    if step == 5:
        kept.update(model=model.state_dict(), optimizer=optimizer.state_dict())


@habit()
def a_copy_now_and_then(model, optimizer, kept, step):
    optimizer.step()
    if step % 7 == 0:
        kept["best"] = copy.deepcopy(model.state_dict())


@habit("a gradient was read", "Read gradients less often")
def reading_gradients(model, optimizer, kept, step):
    kept["largest"] = [param.grad.abs().max() for param in model.parameters()]  # here
    optimizer.step()


@habit("as by an EMA", "Read them less often")
def averaging_weights(model, optimizer, kept, step):
    optimizer.step()
    with torch.no_grad():
        kept["sums"] = [param.sum() for param in model.parameters()]  # here


@habit("shares its memory", "Clone or delete")
def keeping_views(model, optimizer, kept, step):
    kept.setdefault("views", [param.data for param in model.parameters()])
    optimizer.step()  # here


@habit("has hooks", "beside step()")
def hooking_the_step(model, optimizer, kept, step):
    if step == 0:
        optimizer.register_step_pre_hook(lambda *_: None)
    optimizer.step()  # here


@habit("2 backward passes are averaged", "no_sync()")
def accumulating_aloud(model, optimizer, kept, step):
    if step % 2:
        optimizer.step()  # here


def lines_of(group, name, as_class, mode="sliced"):
    with forced(mode, group.rank()) as options, logged() as lines:
        job, kept = Job(group, options, as_class=as_class), {}
        model = nn.Sequential(*(nn.LayerNorm(12) for _ in range(3)), mlp(4))
        net, optimizer = job.wrap(model, sgd(model.parameters(), 0.01))
        for step, x in enumerate(job.batches(16)):
            optimizer.zero_grad()
            loss_of(net, x).backward()
            HABITS[name][0](model, optimizer, kept, step)
    return lines, job.optimizers[0].stats().deferred_parameters


@pytest.mark.parametrize("as_class", [False, True])
@pytest.mark.parametrize("name", HABITS)
def test_rank_zero_names_the_line_and_the_cure_once(ranks, name, as_class):
    (lines, deferred), (others, _) = ranks.run(lines_of, 2, name, as_class)
    body, words = HABITS[name]
    (plan,) = (text for level, text in lines if level == logging.INFO)
    assert re.search(r"Mbit/s.* slices.*a gain of \d+\.\d\d times over DDP", plan) and not others
    warnings = [text for level, text in lines if level == logging.WARNING]
    if not words:
        assert not warnings and deferred
        return
    source, first = inspect.getsourcelines(body)
    line = first + next(at for at, text in enumerate(source) if "# here" in text)
    (warning,) = warnings
    assert all(word in warning for word in (f"{__file__}:{line}", *words)), warning


def test_an_inline_plan_has_no_overlap_to_lose(ranks):
    ((_, text),), _ = ranks.run(lines_of, 2, "reading_gradients", True, "inline")[0]
    assert "travel after backward" in text
