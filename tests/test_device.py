"""Training on the simulated GPU, against DDP. `test_cuda.py` runs the same tests on a real one.

"collective" is NCCL's form of the exchange, on Gloo. "sliced" is staged through host memory.
"""

import contextlib

import pytest
import simulated_streams as streams
import test_batch_weight as weights
import test_compression as lossy
import test_kvstore as stores
import test_local_steps as local
import test_same_clipping as clipping
import test_same_loops as loops
import test_same_models as models
import test_same_reads as reads
import test_same_sharded as sharded
import test_same_wrapper as wrapper
import torch
from torch import nn

import gradwire
import test_routes as routes
from gradwire import devices
from oracle import CLASS, Custom, Job, Scripts, check, forced, in_turns, loss_of, on, sgd, train

LAYOUTS = [(1, "auto"), (2, "sliced"), (2, "collective"), (4, "collective_two_levels")]
script = Scripts()


@pytest.fixture
def device():
    return "sim"


class SideBySide(torch.autograd.Function):
    """Gives gradients that are views of one buffer, as cuDNN does."""

    @staticmethod
    def forward(ctx, *tensors):
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx, *grads):
        parts = torch.cat([grad.flatten() for grad in grads]).split([g.numel() for g in grads])
        return tuple(part.view_as(grad) for part, grad in zip(parts, grads, strict=True))


@script(tolerance=1e-4)
def recurrent_weights_in_one_buffer(job):
    def forward(self, x):
        into, across, *biases = SideBySide.apply(*self.cells.parameters())
        return (x @ into.t() + sum(biases)).tanh() @ across.t()

    model = Custom(forward, cells=nn.RNN(12, 12))
    params = list(model.parameters())
    flat = nn.utils.parameters_to_vector(params).detach()
    nn.utils.vector_to_parameters(flat, params)
    del flat
    net, optimizer = job.wrap(model, sgd(params))

    def read_all_through_one(step):
        if step in (5, 6):
            job.see(params[-1].detach().as_strided((12,), (1,), 0))
            job.checkpoint = model.state_dict()

    train(job, net, optimizer, after=read_all_through_one, steps=10)
    if job.size > 1 and job.options:
        assert job.optimizers[0].stats().deferred_parameters == len(params)
    return model


def buffers_that_change_after_backward(job):
    model = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, 12))
    model.register_buffer("shift", torch.zeros(12))
    net, optimizer = job.wrap(model, sgd(model.parameters()))
    for step, x in enumerate(job.batches(12)):
        optimizer.zero_grad()
        loss_of(net, x + model.shift).backward()
        if step == 5 and job.rank == 0:
            model[1].running_mean.data.add_(1)
        if step == 7:
            job.checkpoint = model.state_dict()
        if step == 8 and job.rank == 0:
            job.checkpoint["1.running_var"].mul_(2)
        if step == 10 and job.rank == 0:
            model[1].running_mean = torch.ones(12)
        optimizer.step()
        with torch.no_grad():
            job.see(net.eval()(x))
        net.train()
    return model


SCRIPTS = [
    *script,
    clipping.our_clipping,
    clipping.stock_clipping,
    clipping.one_rank_reads_a_gradient_and_all_clip,
    clipping.gradients_changed_in_other_ways_before_clipping,
    clipping.grad_scaler_with_fused_sgd_overflows_on_one_rank,
    loops.accumulation_with_no_sync,
    loops.one_rank_skips_its_backward,
    loops.the_users_own_collectives,
    models.unused_on_one_rank,
    models.mixed_dtypes,
    models.channels_last_with_batch_norm,
    models.one_weight_in_two_reentrant_checkpoints,
    routes.adam_and_padding,
]


SHARDED = [(2, "gradients/sliced"), (2, "weights/collective"), (2, "gradients/collective")]
SHARDED += [(4, "weights/two_levels")]
SHARD_SCRIPTS = [
    sharded.accumulating_and_zeroing_in_place,
    sharded.every_kind_of_clipping,
    sharded.adafactor,
    clipping.grad_scaler_with_fused_sgd_overflows_on_one_rank,
    loops.the_users_own_collectives,
    models.unused_on_one_rank,
    models.channels_last_with_batch_norm,
    reads.state_dict_on_rank_zero_alone,
]


@pytest.mark.parametrize(
    ("size", "mode", "training"),
    [*in_turns(SCRIPTS, LAYOUTS, 2), *in_turns(SHARD_SCRIPTS, SHARDED, 1)],
)
def test_same_as_ddp(ranks, device, training, size, mode):
    check(ranks, training, size, mode, device)


@pytest.mark.parametrize(
    "training",
    [*script, buffers_that_change_after_backward, wrapper.buffers_travel_before_each_forward],
)
@pytest.mark.parametrize("mode", ["sliced", "collective"])
def test_the_class_is_the_same_as_ddp(ranks, device, training, mode):
    check(ranks, training, 2, CLASS + mode, device)


@contextlib.contextmanager
def never_waiting(device):
    """The live checks may keep the host from getting more than a step ahead."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    streams.waits.clear()
    yield
    training = {place for thread, place in streams.waits if not thread.startswith("gradwire")}
    assert training <= {"probe.py:finish", "probe.py:fetch"}, training


def steady_steps(group, device, mode, compression):
    torch.manual_seed(group.rank())
    with on(device, group), forced(mode.removeprefix(CLASS), group.rank(), 4096) as options:
        job = Job(group, options | {"compression": compression}, device, as_class=CLASS in mode)
        model = nn.Sequential(nn.Linear(12, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
        model.append(nn.Linear(64, 12))[0].requires_grad_(False)
        trained = [param for param in model.parameters() if param.requires_grad]
        net, optimizer = job.wrap(model, torch.optim.SGD(trained, 0.1, 0.9, fused=True))
        scaler = torch.amp.GradScaler(device)
        for step in range(18):
            with never_waiting(device) if step > 13 else contextlib.nullcontext():
                x = devices.move(torch.randn(200, 12, device="cpu"), torch.device(device, 0))
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                if not job.as_ddp:
                    optimizer.set_batch_weight(len(x) if "sliced" in mode else (x > 0).sum())
                scaler.scale(loss_of(net, x)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(trained, 0.2)
                job.clip(optimizer, 0.1)
                optimizer.step()
                scaler.update()
        return job.optimizers[0].stats()


@pytest.mark.parametrize(
    ("size", "mode", "compression"),
    [
        *((size, mode, None) for size, mode in LAYOUTS),
        (2, CLASS + "collective", None),
        (2, "sliced", "bf16"),
        (2, "gradients/collective", "bf16"),
        (2, "weights/sliced", None),
        (4, "collective_two_levels", "2bit"),
    ],
)
def test_the_host_never_waits_in_a_steady_step(ranks, device, size, mode, compression):
    for stats in ranks.run(steady_steps, size, device, mode, compression):
        assert stats.deferred_parameters == (6 if size > 1 else 0), stats


def compressed(group, device, *args):
    with on(device, group):
        state, own = lossy.summed(group, *args)
    return {name: value.cpu() for name, value in state.items()}, {"gradwire": own["gradwire"]}


@pytest.mark.parametrize(
    ("size", "mode", "compression"),
    [*((3, "collective", name) for name in lossy.CODECS), (3, "collective_two_levels", "2bit")],
)
def test_codecs_on_the_device_lose_nothing(ranks, device, size, mode, compression):
    first, *others = ranks.run(compressed, size, device, mode, compression, range(8))
    for state, _ in others:
        torch.testing.assert_close(state, first[0], rtol=0, atol=0)
    assert first[1]["gradwire"]["residuals"]["1"].any()
    lossy.assert_nothing_lost(*first, [size] * 8)


def overflowing(group, device, mode):
    with (
        on(device, group),
        lossy.wrapped(group, mode, "2bit", model := lossy.linear_model()) as sgd,
    ):
        for step in range(7):
            sgd.zero_grad()
            factor = torch.inf if step == 4 and group.rank() else 1
            (sum(param.sin().sum() for param in model) * factor).backward()
            if sgd.clip_grad_norm_(1e9).isfinite():
                sgd.step()
        return nn.utils.parameters_to_vector(p.contiguous() for p in model).detach().cpu()


@pytest.mark.parametrize("mode", ["sliced", "collective"])
def test_an_overflow_leaves_nothing_in_the_residuals(ranks, device, mode):
    first, second = ranks.run(overflowing, 2, device, mode)
    assert first.isfinite().all() and torch.equal(first, second)


def weighted(group, device, mode):
    set_weight = gradwire.DistributedOptimizer.set_batch_weight

    def from_the_device(optimizer, count):
        set_weight(optimizer, torch.as_tensor(count, device=device) if count else 0)

    torch.manual_seed(0)
    start = weights.mlp().state_dict()
    with on(device, group), forced(mode, group.rank()) as options:
        model = weights.mlp()
        model.load_state_dict(start)
        inner = sgd(model.parameters())
        optimizer = gradwire.DistributedOptimizer(inner, model, process_group=group, **options)
        for step in range(weights.STEPS):
            model.zero_grad(set_to_none=step % 2 == 0)
            for number, x in enumerate(weights.pieces(step, group.rank())):
                with contextlib.nullcontext() if number else optimizer.no_sync():
                    from_the_device(optimizer, len(x))
                    loss_of(model, x.to(device)).backward()
            optimizer.clip_grad_norm_(0.3)
            optimizer.step()
        return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(("size", "mode"), [(1, "auto"), (2, "sliced"), (3, "collective")])
def test_batch_weights_from_the_device(ranks, device, size, mode):
    expected = weights.on_all_samples(size)
    for state in ranks.run(weighted, size, device, mode):
        torch.testing.assert_close(state, expected, rtol=2e-5, atol=2e-5)


def stored(group, device, kind, folder):
    seen, keys = set(), list(range(2, 7))

    def note_place(_, pushed, value):
        seen.update((pushed.device.type, value.device.type))

    def values(round):
        return [stores._value(key, group.rank(), round).to(device) for key in keys]

    with on(device, group, default=False), stores._create(group, kind) as store:
        store.init(keys, outs := values(0))
        store.set_optimizer("adam", learning_rate=0.1)
        for round in range(3):
            store.pushpull(keys, values(round), outs)
            store.save_optimizer_states(path := folder / f"states{group.rank()}")
            store.barrier()
            store.load_optimizer_states(path)
            store.barrier()
        store.set_updater(note_place)
        store.pushpull(keys, values(0), outs)
        store.barrier()
        return [out.cpu() for out in outs], seen


def test_a_device_store_keeps_its_keys_on_the_device(ranks, device, tmp_path):
    expected, places = ranks.run(stored, 2, device, "dist_sync", tmp_path)[0]
    assert places == {"cpu"}
    for outs, places in ranks.run(stored, 2, device, "dist_device_sync", tmp_path):
        assert places == {device}
        torch.testing.assert_close(outs, expected)


def with_a_fault(group, device, fault):
    torch.manual_seed(0)
    with on(device, group), forced("collective", group.rank()) as options:
        job, model = Job(group, options, device), weights.mlp()
        net, optimizer = job.wrap(model, sgd(model.parameters()))

        def spoil(step):
            if step == 0 and group.rank() and fault == "workers_disagree":
                model[2].bias.data[3] += 1e-6
            if step == 3 and group.rank() and fault == "nan":
                model[2].bias.register_hook(lambda grad: grad * torch.nan)

        train(job, net, optimizer, after=spoil, steps=8)
        return {finding.code: finding.evidence for finding in optimizer.findings}


@pytest.mark.parametrize("fault", ["workers_disagree", "nan"])
def test_the_live_checks_name_the_tensor(ranks, device, fault):
    assert "2.bias" in ranks.run(with_a_fault, 2, device, fault)[0][fault]


@pytest.mark.parametrize(
    ("mode", "size"),
    [("sliced", 2), pytest.param("collective_two_levels", 4, marks=pytest.mark.slow)],
)
def test_local_steps(ranks, device, mode, size):
    local.test_the_weights_are_the_oracles(ranks, mode, size, {}, device, "")
