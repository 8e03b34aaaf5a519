"""DDP's values, however and whenever a weight or a gradient is read."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from gradwire.engine import guard
from gradwire.shards import released
from oracle import CASES, Scripts, check, in_turns, loss_of, mlp, scripted, sgd, train
from ranks import in_a_child

script = Scripts()
PROBE = torch.linspace(-1, 1, 24).view(2, 12)


def reading(job, read, *, ranks=None):
    """Trains, and calls `read(model)` straight after each step on `ranks`."""
    model = mlp()

    def after(_):
        if ranks is None or job.rank in ranks:
            job.see(*read(model))

    train(job, *job.wrap(model, sgd(model.parameters())), after=after)
    return model


@script()
def evaluation_on_rank_zero_alone(job):
    return reading(job, torch.no_grad()(lambda model: [model(PROBE)]), ranks=[0])


@script()
def state_dict_on_rank_zero_alone(job):
    return reading(job, lambda model: model.state_dict().values(), ranks=[0])


@script()
def ema_on_rank_zero_alone(job):
    averages = []

    def update(model):
        if not averages:
            averages.append(AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)))
        averages[0].update_parameters(model)
        return averages[0].parameters()

    return reading(job, update, ranks=[0])


def _saved(param):
    file = io.BytesIO()
    torch.save({"weight": param}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["weight"]


def _in_a_child(param):
    return torch.tensor(in_a_child(lambda: param[0, :4].tolist()))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def _as_upstream(p):
    ones = torch.ones(p.shape, requires_grad=True)
    return torch.autograd.grad(ones * 2, ones, grad_outputs=p)[0]


def _as_seed(p):
    ones = torch.ones(p.shape, requires_grad=True)
    ones.backward(p)
    return ones.grad


def _as_anothers_gradient(p):
    other = nn.Parameter(torch.ones(p.shape))
    other.grad = p
    (other * 0).sum().backward()
    return other.grad


def _by_set(p):
    return torch.empty(0).set_(p.clone() if isinstance(p, released._Parameter) else p)


def _as_anothers_data(p):
    other = torch.empty(0)
    other.data = p
    return other


def _by_an_alias_made_unseen(p):
    with torch._C.DisableTorchFunction():
        return p.data


def _negated(p: torch.Tensor) -> torch.Tensor:
    return -p


# These skip `__torch_function__`.
FROM_CPP = [
    lambda p: torch.tensor(p),
    lambda p: torch.ones(1).new_tensor(p),
    lambda p: torch.as_tensor(p, dtype=torch.float64),
    lambda p: torch.asarray(p, copy=True, requires_grad=False),
    _by_set,
    lambda p: p.as_subclass(torch.Tensor),
    lambda p: torch.func.vjp(torch.sin, p)[0],
    lambda p: torch.func.jvp(torch.sin, (p,), (p,))[1],
    lambda p: torch.func.jacrev(lambda x: x.square().sum(0))(p),
    lambda p: scripted(_negated)(p),
    torch.func.grad(lambda x: x.square().sum()),
    torch.func.functionalize(torch.sin),
    torch.vmap(torch.sin),
    torch.autograd.Variable,
    torch.Tensor,
    _as_upstream,
    _as_seed,
    _as_anothers_gradient,
    _as_anothers_data,
    _by_an_alias_made_unseen,
]
WAYS = [
    *FROM_CPP,
    lambda p: p.data,
    lambda p: p.T,
    lambda p: p[1:],
    lambda p: torch.cat([p, p]),
    lambda p: torch.add(torch.ones(()), other=p),
    lambda p: torch._foreach_mul([p], 2.0)[0],
    lambda p: torch.empty(p.shape).copy_(p),
    lambda p: torch.tensor(p.tolist()),
    lambda p: torch.from_numpy(p.numpy(force=True)),
    lambda p: torch.tensor(float(repr(p).split("[[")[1].split(",")[0])).round(decimals=2),
    lambda p: torch.frombuffer(bytearray(p.untyped_storage().tolist()), dtype=p.dtype),
    lambda p: nn.utils.parameters_to_vector([p]),
    lambda p: pickle.loads(pickle.dumps(p)),
    copy.copy,
    copy.deepcopy,
    nn.Parameter,
    Doubling.apply,
    _saved,
    _in_a_child,
]


def assert_pending(job, tensor):
    if job.size > 1 and job.options is not None and job.options["kvstore"] != "auto":
        released = job.shards and type(tensor) is not nn.Parameter
        assert job.options["priority"] is False or guard.is_protected(tensor) or released


@script()
def every_way_to_read_a_weight(job):
    model = mlp()

    def after(step):
        if step >= 4:
            assert_pending(job, model[2].weight)
            # A forked child cannot fetch a released weight, and this one is whole once it is read.
            if job.shards and WAYS[step - 4] is _in_a_child:
                model[2].weight.sum()
            value = WAYS[step - 4](model[2].weight)
            assert not guard.is_protected(value), step
            job.see(value)

    train(job, *job.wrap(model, sgd(model.parameters(), 0.02)), after=after, steps=4 + len(WAYS))
    return model


@script(overlaps=False)
def every_way_to_read_a_gradient(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters(), 0.02))
    for step, x in enumerate(job.batches(4 + len(WAYS))):
        optimizer.zero_grad()
        loss_of(net, x).backward()
        if step >= 4:
            assert_pending(job, model[2].weight.grad)
            job.see(WAYS[step - 4](model[2].weight.grad))
        job.see(*(param.grad for param in model.parameters()))
        optimizer.step()
    return model


@script()
def weights_written_after_the_step(job):
    model = mlp()
    other = {name: torch.full_like(value, 0.1) for name, value in model.state_dict().items()}

    @torch.no_grad()
    def after(step):
        model[0].weight.clamp_(-0.2, 0.2)
        model[2].bias.data = torch.full((24,), step / 10)
        if step == 5:
            model.load_state_dict(other)

    train(job, *job.wrap(model, sgd(model.parameters())), after=after)
    return model


@script(overlaps=None)
def gradients_written_before_the_step(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for x in job.batches():
        optimizer.zero_grad()
        loss_of(net, x).backward()
        model[0].weight.grad.mul_(3)
        model[2].weight.grad = model[2].weight.grad.sign() / 100
        model[4].bias.grad = None
        optimizer.step()
        model[4].weight.grad.fill_(7)
    return model


@script()
def aliases_made_before_the_step(job):
    model = mlp()
    aliases = []

    def after(step):
        if step == 4:
            aliases.extend([model[0].weight.data, model[0].bias.detach(), model[2].weight[3]])
            aliases.append(torch.from_numpy(model[2].bias.detach().numpy()))
        job.see(*aliases)

    train(job, *job.wrap(model, sgd(model.parameters())), after=after)
    return model


@script()
def a_state_dict_kept_from_the_start(job):
    model = mlp()
    kept = model.state_dict()
    train(job, *job.wrap(model, sgd(model.parameters())), after=lambda _: job.see(*kept.values()))
    return model


@script(overlaps=False)
def arrays_of_a_state_dict_kept_from_the_start(job):
    model = mlp()
    kept = model.state_dict()
    arrays = [each.numpy() for each in kept.values()]

    def after(_):
        job.see(*(torch.tensor(each.tolist()) for each in arrays))

    train(job, *job.wrap(model, sgd(model.parameters())), after=after)
    return model


@script(overlaps=False)
def evaluation_by_a_torchscript_twin_made_late(job):
    model = mlp()
    twins = []

    @torch.no_grad()
    def after(step):
        if step == 4:
            twins.append(scripted(model))
        job.see(*(twin(PROBE) for twin in twins))

    train(job, *job.wrap(model, sgd(model.parameters())), after=after)
    return model


@script(overlaps=None)
def kept_gradients(job):
    model = mlp()
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    kept = []
    for step, x in enumerate(job.batches()):
        loss_of(net, x).backward()
        job.see(*kept)
        if step == 4:
            kept = [model[2].weight.grad.data, model[0].weight.grad]
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        job.see(*kept)
    return model


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def _first_read_in_modes(job, make):
    model = nn.Sequential(*(nn.Linear(12, 12, bias=False) for _ in range(3)))
    modes = [
        lambda: torch.autocast("cpu", torch.float16),
        torch.inference_mode,
        lambda: torch.device("meta"),
        Counting,
        contextlib.nullcontext,
    ]

    def after(step):
        with modes[step % 5]() as mode:
            if step % 5 < 4:
                job.see(model[1].weight + 1)
            else:
                job.see(torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(PROBE))
        if isinstance(mode, Counting):
            job.see(torch.tensor(mode.calls))

    train(job, *job.wrap(model, make(model.parameters())), after=after, steps=11)
    return model


@script()
def the_update_ignores_the_readers_modes(job):
    return _first_read_in_modes(job, lambda params: torch.optim.AdamW(params, 0.01))


@script(tolerance=2e-3)
def muons_products_ignore_autocast(job):
    return _first_read_in_modes(job, lambda params: torch.optim.Muon(params, 0.002))


@pytest.mark.parametrize(("size", "mode", "training"), in_turns(script, CASES, 4))
def test_same_as_ddp(ranks, training, size, mode):
    check(ranks, training, size, mode)
