"""Optimizers from other packages: declared, known by name, wrapped, or with their own methods."""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import gradwire
from gradwire import grains
from gradwire.errors import UsageError
from oracle import CLASS, Job, Scripts, check, forced, loss_of, mlp, sgd, train
from ranks import logged

script = Scripts()
MODES = ["sliced", CLASS + "sliced"]
STEPS = 10


def real_class(package, name):
    """timm's own start-up needs torchvision, so its optimizers are loaded without that."""
    if package != "timm":
        return getattr(importlib.import_module(package), name)
    for module in {"timm", "timm.optim"} - sys.modules.keys():
        sys.modules[module] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    folder = Path(sys.modules["timm"].__file__).parent / "optim"
    sys.modules["timm.optim"].__path__ = [str(folder)]
    path = next(path for path in folder.glob("*.py") if f"\nclass {name}(" in path.read_text())
    return getattr(importlib.import_module(f"timm.optim.{path.stem}"), name)


def needs(package):
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


class Signum(optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param]
                state["mean"] = 0.9 * state.get("mean", 0) + param.grad
                rate = group["lr"] * getattr(param, "rate_factor", 1)
                param -= rate * self.direction(state["mean"], group)

    def direction(self, mean, group):
        return mean / mean.norm()


def declared(**members):
    return gradwire.per_tensor(type("Declared", (Signum,), members))


def trained(job, make, **loop):
    model = mlp()
    model[0].weight.rate_factor = 3
    train(job, *job.wrap(model, make(model.parameters())), steps=STEPS, **loop)
    return model


@script()
def declared_and_reading_marks_on_parameters(job):
    return trained(job, declared())


@script(overlaps=False)
def never_guessed(job):
    return trained(job, Signum)


@script()
def a_subclass_that_leaves_step_alone(job):
    class Tuned(optim.AdamW):
        def __init__(self, params):
            super().__init__(params, lr=0.01, eps=1e-4)

    return trained(job, Tuned)


@script(overlaps=False)
def a_subclass_with_a_step_of_its_own(job):
    class Clipped(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    return trained(job, lambda params: Clipped(params, 0.1))


@script(overlaps=False)
def a_subclass_that_changes_what_step_calls(job):
    return trained(job, type("Child", (declared(),), {"direction": _over_all_tensors}))


@script()
def a_declared_subclass_that_calls_its_parents_step(job):
    @gradwire.per_tensor
    class Centred(optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in (param for group in self.param_groups for param in group["params"]):
                param.grad -= param.grad.mean()
            super().step()

    sgd(mlp().parameters())
    return trained(job, lambda params: Centred(params, 0.1, momentum=0.9))


def _over_all_tensors(self, mean, group):
    return mean / torch.stack([param.grad.norm() for param in group["params"]]).norm()


def _counting_in_the_group(self, mean, group):
    group["calls"] = group.get("calls", 0) + 1
    return mean


def _at_random(self, mean, group):
    torch.rand(1)
    return mean


def _refuted(job, direction, reason):
    with logged() as lines:
        model = trained(job, declared(direction=direction))
    said = [text for level, text in lines if level == logging.WARNING]
    assert len(said) == (job.options is not None and job.rank == 0), said
    assert all("Declared cannot be stepped in parts" in text and reason in text for text in said)
    job.see(torch.rand(1))
    return model


@script(overlaps=False)
def a_false_declaration_is_found_out(job):
    return _refuted(job, _over_all_tensors, "depends on the others")


@script(overlaps=False)
def a_declared_class_that_counts_in_its_groups(job):
    return _refuted(job, _counting_in_the_group, "changes its groups")


@script(overlaps=False)
def a_declared_class_that_draws_random_numbers(job):
    return _refuted(job, _at_random, "random numbers")


class Sharp(optim.Optimizer):
    """As SAM: two methods of its own, around an optimizer that shares its groups."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base, self.radius = sgd(self.param_groups), 0.0
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        params = self.param_groups[0]["params"]
        norm = torch.stack([param.grad.norm() for param in params]).norm()
        for param in params:
            self.state[param]["home"] = param.data.clone()
            param.add_(param.grad * self.radius / norm)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.data = self.state[param].pop("home")
        self.base.step()
        self.zero_grad()


@script(overlaps=None)
def two_steps_of_its_own(job):
    net, optimizer = job.wrap(model := mlp(), Sharp(model.parameters()))
    optimizer.radius = 0.05
    for x in job.batches():
        for step in (optimizer.first_step, optimizer.second_step):
            loss_of(net, x).backward()
            step()
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("training", script)
def test_same_as_ddp(ranks, training, mode):
    check(ranks, training, 2, mode)


def schedule_free(job):
    make = real_class("schedulefree", "AdamWScheduleFree")
    net, optimizer = job.wrap(model := mlp(), make(model.parameters(), 0.01, eps=1e-4))
    for _ in range(2):
        optimizer.train()
        train(job, net, optimizer)
        optimizer.eval()
        job.see(model[0].weight)
    return model


def lookahead(job):
    model = mlp()
    optimizer = real_class("timm", "Lookahead")(sgd(model.parameters()), k=3)
    net, optimizer = job.wrap(model, optimizer)
    train(job, net, optimizer)
    optimizer.sync_lookahead()
    job.see(optimizer.state_dict()["state"][0]["momentum_buffer"])
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("training", "package"), [(schedule_free, "schedulefree"), (lookahead, "timm")]
)
def test_the_methods_of_real_wrappers_are_passed_on(ranks, training, package, mode):
    needs(package)
    check(ranks, training, 2, mode)


def known(group, package, name):
    """The weights after steps that were put off, and after whole ones on the same averages."""
    states = []
    for priority in (True, False):
        with forced("sliced", group.rank()) as options:
            job = Job(group, options | {"priority": priority}, as_class=True)
            rate = {} if package == "transformers" else {"lr": 0.01}
            cls = real_class(package, name)
            states.append(trained(job, lambda params, c=cls, r=rate: c(params, **r)).state_dict())
        assert bool(job.optimizers[0].stats().deferred_parameters) == priority, (
            job.optimizers[0].stats().reason
        )
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("package", "name"), [(key, name) for key, names in grains.KNOWN.items() for name in names]
)
def test_each_known_class_gives_the_same_bits_in_parts(ranks, package, name):
    needs(package)
    ranks.run(known, 2, package, name)


def test_only_an_optimizer_class_can_be_declared():
    assert gradwire.per_tensor(cls := type("Mine", (Signum,), {})) is cls
    for wrong in (sgd(mlp().parameters()), nn.Linear, "Lion"):
        with pytest.raises(UsageError, match="takes a subclass"):
            gradwire.per_tensor(wrong)
