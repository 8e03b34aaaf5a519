"""Rows and factors give DDP's weights, and whatever does not fit them travels dense."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire.engine.routes import factors
from gradwire.plan import planner
from oracle import Custom, Job, Scripts, check, forced, sgd
from ranks import patched

scripts = Scripts()
WORDS, WIDTH, STEPS, ODD_STEP = 300, 64, 9, 5
SLICE_BYTES = 20_000
ROUTES = {"table.weight": "rows", "first.weight": "factors", "second.weight": "factors"}


def body(self, words):
    return self.second(self.first(self.table(words)).tanh())


def network(forward=body, **table):
    layers = {"first": nn.Linear(WIDTH, 96), "second": nn.Linear(96, WIDTH, bias=False)}
    return Custom(forward, table=nn.Embedding(WORDS, WIDTH, **table), **layers)


def words(job, step, shape=(2, 2)):
    generator = torch.Generator().manual_seed(100 * step + job.rank)
    return torch.randint(12, shape, generator=generator).to(job.device)


def plain_loss(net, x, step):
    return (net(x).float() - 1).square().mean()


def run(job, model, loss=plain_loss, make=sgd, clip=True, **ddp):
    net, optimizer = job.wrap(model.to(job.device), make(model.parameters()), **ddp)
    job.routes = []
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=step != 7)
        loss(net, words(job, step), step).backward()
        if clip:
            job.see(job.clip(optimizer, 0.5))
        optimizer.step()
        if job.options is not None:
            if step == ODD_STEP:
                optimizer.synchronize()
            job.routes.append({k: v for k, v in optimizer.stats().routes.items() if v != "dense"})
    return model


def expect(job, usual=ROUTES, odd=None):
    """The routes of the last step, and of the one at which one rank does something odd."""
    if job.options is not None and job.size > 1 and job.options["kvstore"] != "auto":
        assert job.routes[-1] == usual, job.routes
        assert job.routes[ODD_STEP] == (usual if odd is None else odd), job.routes


def without(*names):
    return {name: route for name, route in ROUTES.items() if name.split(".")[0] not in names}


def is_odd(job, step):
    return step == ODD_STEP and job.rank == job.size - 1


@scripts()
def adam_and_padding(job):
    model = run(job, network(padding_idx=0), make=lambda p: torch.optim.AdamW(p, eps=1e-3))
    expect(job)
    return model


@scripts(tolerance=2e-4)
def autocast_on_one_rank(job):
    def loss(net, x, step):
        with torch.autocast(torch.device(job.device).type, torch.bfloat16, enabled=job.rank == 0):
            # Later steps would magnify a last bit to bfloat16's.
            return plain_loss(net, x, step) * 0.01

    model = run(job, network(), loss, clip=False)
    expect(job)
    return model


def once(name, odd_loss, dense):
    """A script in which one rank, at one step, has another loss."""

    def script(job):
        model = network()

        def loss(net, x, step):
            return odd_loss(job, model, net, x) if is_odd(job, step) else plain_loss(net, x, step)

        run(job, model, loss)
        expect(job, odd=without(*dense))
        return model

    script.__name__ = name
    globals()[name] = scripts()(script)


def penalty(job, model, net, x):
    return (
        plain_loss(net, x, 0) + 1e-9 * model.first.weight.square().sum() + model.table.weight.mean()
    )


def early_penalty_under_autocast(job, model, net, x):
    with torch.autocast(torch.device(job.device).type, torch.bfloat16):
        extra = F.linear(torch.ones(1, 96, device=job.device), model.second.weight).float().mean()
    return extra + plain_loss(net, x, 0)


def twice(job, model, net, x):
    return (
        plain_loss(net, x, 0) + model.first(torch.ones(1, WIDTH, device=job.device)).square().mean()
    )


def large_batch(job, model, net, x):
    return plain_loss(net, torch.arange(WORDS, device=job.device).view(3, -1), 0)


def larger_batch(job, model, net, x):
    return plain_loss(net, words(job, 77, (3, 2)), 0)


def hooked(job, model, net, x):
    def in_place(grad):
        grad.data.mul_(3)
        handle.remove()

    handle = model.first.weight.register_hook(in_place)
    return plain_loss(net, x, 0)


def hook_on_the_output(job, model, net, x):
    output = net(x)
    output.register_hook(lambda grad: grad.flip(-1) * 2)
    return output.square().mean()


def hook_on_the_input(job, model, net, x):
    def once(layer, inputs):
        handle.remove()
        return inputs[0] * 2

    handle = model.second.register_forward_pre_hook(once)
    return plain_loss(net, x, 0)


def gradient_penalty(job, model, net, x):
    inputs = torch.ones(2, 96, device=job.device, requires_grad=True)
    (slope,) = torch.autograd.grad(model.second(inputs).tanh().sum(), inputs, create_graph=True)
    return plain_loss(net, x, 0) + 0.01 * slope.square().mean()


once("a_tiny_penalty", penalty, ["first", "table"])
once("a_second_use_under_autocast", early_penalty_under_autocast, ["second"])
once("a_layer_called_twice", twice, ["first"])
once("a_batch_that_outgrows_the_routes", large_batch, ["first", "second", "table"])
once("a_batch_that_grows_a_little", larger_batch, [])
once("a_hook_that_changes_the_gradient", hooked, ["first"])
once("a_hook_on_the_output", hook_on_the_output, [])
once("a_hook_that_changes_the_input", hook_on_the_input, ["second"])
once("a_gradient_penalty", gradient_penalty, ["second"])


@scripts()
def tied(job):
    model = network(lambda self, x: self.head(body(self, x)))
    model.head = nn.Linear(WIDTH, WORDS)
    model.head.weight = model.table.weight
    run(job, model)
    expect(job, without("table"))
    return model


@scripts()
def accumulation_begins(job):
    model = network()
    net, optimizer = job.wrap(model, sgd(model.parameters(), 0.02))
    for step in range(12):
        optimizer.zero_grad()
        if step >= ODD_STEP:
            with job.no_sync(optimizer):
                plain_loss(net, words(job, 50 + step), 0).backward()
        plain_loss(net, words(job, step), 0).backward()
        optimizer.step()
    if job.options is not None:
        assert "factors" not in optimizer.stats().plan
    return model


@scripts(overlaps=None)
def a_layer_that_ranks_skip(job):
    def forward(self, x):
        hidden = self.first(self.table(x))
        return hidden if self.skip else self.second(hidden)

    def loss(net, x, step):
        model.skip = is_odd(job, step) or step == ODD_STEP + 1
        return plain_loss(net, x, step) * 0.1

    run(job, model := network(forward), loss, find_unused_parameters=True)
    expect(job)
    return model


@scripts(overlaps=None)
def checkpoints_and_copies(job):
    def forward(self, x):
        hidden = checkpoint(self.first, self.table(x), use_reentrant=False).tanh()
        return checkpoint(self.second, hidden, use_reentrant=True)

    def loss(net, x, step):
        pickle.dumps(copy.deepcopy(model.first))
        with torch.no_grad():
            body(model, x)
        return plain_loss(net, x, step)

    run(job, model := network(forward), loss)
    expect(job)
    return model


@scripts(overlaps=None)
def only_routed_tensors(job):
    model = Custom(lambda self, x: self.table(x), table=nn.Embedding(WORDS, WIDTH))
    run(job, model)
    expect(job, without("first", "second"))
    return model


@scripts(overlaps=None)
def sparse_gradients(job):
    model = network(sparse=True)
    run(job, model, make=lambda p: torch.optim.SGD(p, 0.1), clip=False)
    assert model.table.weight.grad.is_sparse
    job.see(model.table.weight.grad.to_dense())
    expect(job)
    return model


@scripts(overlaps=None)
def sparse_adam(job):
    model = Custom(lambda self, x: self.bag(x), bag=nn.EmbeddingBag(WORDS, WIDTH, sparse=True))
    return run(job, model, make=lambda p: torch.optim.SparseAdam(list(p), 0.01), clip=False)


@pytest.mark.parametrize(
    ("size", "mode"), [(2, "sliced"), (2, "collective"), (3, "inline"), (3, "two_levels")]
)
@pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)
def test_same_as_ddp(ranks, script, size, mode):
    check(ranks, script, size, mode)


def odd_sparsity(group, mode, dense_only):
    """No layer announces the sparse gradient. At one step it is dense on one rank, or absent."""

    def forward(self, x):
        table = self.table.weight.detach() if self.absent else self.table.weight
        return self.first(F.embedding(x, table, sparse=self.sparse))

    def loss(net, x, step):
        model.sparse = not dense_only and not is_odd(job, step)
        model.absent = step in (0, 6) and job.rank == 0
        return plain_loss(net, x, step)

    with forced(mode, group.rank(), SLICE_BYTES) as options:
        job = Job(group, options)
        model = network(forward)
        run(job, model, loss, lambda params: torch.optim.SGD(params, 0.1))
    assert model.table.weight.grad.is_sparse != dense_only
    return model.state_dict(), job.seen


@pytest.mark.parametrize("mode", ["sliced", "inline", "collective"])
def test_sparse_and_dense_gradients_mix_and_clip(ranks, mode):
    expected, _ = ranks.run(odd_sparsity, 2, mode, True)
    for result in ranks.run(odd_sparsity, 2, mode, False):
        torch.testing.assert_close(result, expected)


def weighted(group, mode, routes, dtype):
    def loss(net, x, step):
        job.optimizers[0].set_batch_weight(step % 3 + job.rank)
        return plain_loss(net, x, step)

    with (
        forced(mode, group.rank(), SLICE_BYTES) as options,
        patched(planner, "pays", lambda *_: routes),
    ):
        job = Job(group, options)
        model = run(job, network().to(dtype), loss)
    return model.state_dict(), job.routes[-1], job.optimizers[0].stats()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "mode"), [(3, "sliced"), (4, "two_levels")])
def test_a_route_changes_no_bit_and_saves_bytes(ranks, size, mode, dtype):
    (dense, none, before), (routed, routes, after) = (
        ranks.run(weighted, size, mode, taken, dtype)[0] for taken in (False, True)
    )
    torch.testing.assert_close(routed, dense, rtol=0, atol=0)
    assert (none, routes) == ({}, ROUTES)
    assert after.bytes_sent < 0.6 * before.bytes_sent
    assert "as rows: table.weight; as factors: first.weight, second.weight" in after.plan


def unlike_ranks(group, name):
    differing = {"kernels": lambda _: group.rank(), "probe": lambda *_: (group.rank(), 0.0)}[name]
    with forced("sliced", group.rank(), SLICE_BYTES) as options, patched(factors, name, differing):
        job = Job(group, options)
        run(job, network())
    return job.routes[-1], job.optimizers[0].stats().reason


@pytest.mark.parametrize("name", ["kernels", "probe"])
def test_ranks_that_may_round_differently_send_no_factors(ranks, name):
    for routes, reason in ranks.run(unlike_ranks, 2, name):
        assert routes == without("first", "second")
        assert "Linear layers travel dense because the ranks" in reason


def by_default(group):
    job = Job(group, {})
    model = nn.Sequential(nn.Embedding(20_000, 128), nn.Linear(128, 64), nn.Linear(64, 8))
    run(job, model)
    return job.routes[-1]


def test_routes_need_no_option(ranks):
    assert ranks.run(by_default, 2)[0]["0.weight"] == "rows"
