"""What only a simulated GPU can show: missing waits, launches, memory, order, time and failure."""

import os
import signal
import time

import pytest
import simulated
import simulated_streams as streams
import torch
import torch.distributed as dist
from torch import nn

import gradwire
import jobs
from gradwire import devices
from gradwire.bench import network
from gradwire.comm import communicators
from gradwire.comm.nccl import DeviceExchange
from gradwire.errors import PeerError, UsageError
from gradwire.health import checksums
from gradwire.health.probe import Probe
from gradwire.health.vitals import Times
from oracle import Custom, forced, on
from pauses import check_each_part, planted
from ranks import patched


def train(group, steps, after=lambda *_: None, *, mode="collective", model=None, **options):
    """Returns the weights as one vector."""
    torch.manual_seed(rank := group.rank())
    with on("sim", group), forced(mode, rank, 1 << 16) as usual:
        model = model() if model else nn.Sequential(*(nn.Linear(127, 127) for _ in range(4)))
        sgd, options = torch.optim.SGD(model.parameters(), 0.1), usual | options
        optimizer = gradwire.DistributedOptimizer(sgd, model, process_group=group, **options)
        x = torch.randn(200, 127)
        for step in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            after(step, optimizer)
        optimizer.close()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def forgetting(group, mode, whose):
    """The default stream does not wait for the others, or they do not wait for it."""
    simulated.install()
    wait, default, steps = streams.Stream.wait_event, streams.current_stream(), []

    def forgetful(stream, event):
        if len(steps) < 4 or whose != ("default" if stream is default else "others"):
            wait(stream, event)

    def late(stream, work, run=devices.Stream.run, **options):
        """The stream that should be waited for is late for certain."""
        with (devices.Stream.current(stream.device) if whose == "others" else stream).entered():
            streams.sleep(0.01)
        return run(stream, work, **options)

    with patched(streams.Stream, "wait_event", forgetful), patched(devices.Stream, "run", late):
        return train(group, 6, lambda step, _: steps.append(step), mode=mode)


@pytest.mark.parametrize("mode", ["collective", "sliced"])
def test_a_missing_wait_is_caught(ranks, mode):
    right, same = ranks.run(forgetting, 2, mode, None)
    assert torch.equal(right, same)
    for whose in ("default", "others"):
        assert not torch.allclose(ranks.run(forgetting, 2, mode, whose)[0], right), whose


def memory(group, mode):
    held, start = [], time.monotonic()

    def count(step, optimizer):
        optimizer.synchronize()
        held.append(simulated.bytes_held(start))

    weights = train(group, 16, count, mode=mode).nbytes
    return [each / weights for each in held[-3:]]


@pytest.mark.parametrize("mode", ["collective", "sliced"])
def test_buffers_persist_and_hold_one_copy_of_the_gradients(ranks, mode):
    alone = ranks.run(memory, 1, "auto")[0]
    for shares in ranks.run(memory, 2, mode):
        assert max(shares) - min(shares) < 0.01 and 0.98 < shares[-1] - alone[-1] < 1.02


def launches_of_the_checks(group, tensors):
    with on("sim", group):
        params = [torch.randn(3, 5, requires_grad=True) for _ in range(tensors)]
        probe = Probe(params)
        simulated.launches.clear()
        for index, param in enumerate(params):
            probe.sample(index, param)
        probe.take(1, 0.0, Times(), ())
        return simulated.launches.total()


def test_the_live_checks_take_a_few_launches_whatever_the_number_of_tensors(ranks):
    few, many = (ranks.run(launches_of_the_checks, 1, count)[0] for count in (60, 600))
    assert few == many < 16


def checksums_on_both(group):
    simulated.install()
    kinds = (torch.float32, torch.bfloat16, torch.float64, torch.complex64)
    tensors = [torch.randn(size).to(kind) for size in ((), (0,), (7, 3)) for kind in kinds]
    tensors += [torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)]
    tensors += [torch.randn(1100, 1000), torch.randn(4, 6).t()]
    return checksums.of_each(tensors), checksums.of_each([each.to("sim") for each in tensors])


def test_checksums_are_the_same_on_any_device(ranks):
    here, there = ranks.run(checksums_on_both, 1)[0]
    assert here == there and len(set(here)) > 10


class Shared(torch.autograd.Function):
    """It makes a collective call in backward, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx, x, group, log):
        ctx.group, ctx.log = group, log
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.log.append("script")
        dist.all_reduce(torch.zeros(1, device="cpu"), group=ctx.group)
        return grad, None, None


def launch_order(group, place):
    log, orders, finish = [], [], communicators.Communicators._finish

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = Shared.apply(x, group, log) if number == place else x
            x = x if number == 3 and group.rank() else layer(x)
        return x

    def model():
        return Custom(forward, layers=nn.ModuleList(nn.Linear(127, 127) for _ in range(6)))

    def note(self, *args):
        log.append("gradwire")
        finish(self, *args)

    def end(*_):
        orders.append(log.copy())
        log.clear()

    with patched(communicators.Communicators, "_finish", note):
        train(group, 6, end, model=model)
    return orders[1:]


def test_all_ranks_launch_in_one_order_though_one_skips_a_layer(ranks):
    first, second = ranks.run(launch_order, 2, 2)
    assert first == second and all("script" in order for order in first)


def broadcasts(group):
    log, run = [], DeviceExchange._communicate

    def note(exchange, handle, *args):
        log.append("pull" if handle.gathers else "push")
        run(exchange, handle, *args)

    def broadcast(*args, original=DeviceExchange.broadcast):
        log.append("buffers")
        return original(*args)

    def model():
        return nn.Sequential(nn.BatchNorm1d(127), *(nn.Linear(127, 127) for _ in range(6)))

    with (
        patched(DeviceExchange, "_communicate", note),
        patched(DeviceExchange, "broadcast", broadcast),
    ):
        train(group, 7, lambda step, _: step < 6 and log.clear(), model=model)
    return log


def test_buffers_go_once_and_ahead_of_the_pulls(ranks):
    for log in ranks.run(broadcasts, 2):
        assert log.count("buffers") == 1 and "pull" in log[log.index("buffers") :]


def on_a_slow_link(group):
    seen, finish = {}, communicators.Communicators._finish

    def slowly(self, work, sent):
        streams.sleep(sent / 2e6)
        finish(self, work, sent)

    def look(step, optimizer):
        seen[step] = time.perf_counter(), optimizer.stats(), [f.code for f in optimizer.findings]

    with patched(communicators.Communicators, "_finish", slowly):
        train(group, 26, look, mode="collective_two_levels")
    (start, before, _), (end, after, codes) = seen[15], seen[25]
    return (after.wait_seconds - before.wait_seconds) / (end - start), after.reason, codes


def test_waits_of_the_stream_are_counted_and_the_link_is_timed(ranks):
    for share, reason, codes in ranks.run(on_a_slow_link, 2):
        assert share > 0.3 and "network_bound" in codes
        assert 2 < int(reason.split()[3]) <= 16, reason


def test_a_steps_parts_are_timed_on_the_gpu_though_the_host_runs_ahead(ranks):
    check_each_part(ranks, 2, "collective", "sim")


def timed_on_a_slow_link(group):
    finish = communicators.Communicators._finish

    def slowly(self, work, sent):
        streams.sleep(sent / 1e5)
        finish(self, work, sent)

    with patched(communicators.Communicators, "_finish", slowly):
        return planted(group, "collective", "sim", {})


def test_a_stream_that_waits_for_a_transfer_waits_for_the_link(ranks):
    stats = ranks.run(timed_on_a_slow_link, 2)[0]
    for own in stats.breakdown.ranks:
        assert own.bytes_sent == pytest.approx(stats.bytes_sent / stats.steps, rel=0.3)
        assert own.link_wait_seconds > 0.3 * own.bytes_sent / 1e5 and own.overlap < 0.7, own
    assert any("10 times as fast" in remedy.action for remedy in stats.breakdown.remedies)


def bad_count(group):
    def set_twice(step, optimizer):
        optimizer.set_batch_weight(torch.tensor(-3))
        streams.synchronize()
        with pytest.raises(UsageError, match=r"0 or more, not -3\.0"):
            optimizer.set_batch_weight(1)

    train(group, 1, set_twice, mode="auto")


def test_a_bad_count_on_the_device_is_refused_at_the_next_call(ranks):
    ranks.run(bad_count, 1)


def losing_a_peer(rank, folder, how, then):
    def fail(step, optimizer):
        if step == 14 and rank:
            # Its host takes part in the next step, and its GPU never does.
            streams.sleep(100)
        elif step == 15 and rank:
            jobs.mark(folder)
            os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        elif step == 15:
            weight = optimizer.param_groups[0]["params"][0].detach()
            if then == "steps on":
                with pytest.raises(PeerError, match="Rank 1"):
                    optimizer.step()
                    optimizer.step()
            (folder / "finite").write_text(str(weight.isfinite().all().item()))
            raise SystemExit(3)

    train(dist.group.WORLD, 18, fail, timeout=3)


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_script_that_blocks_on_its_gpu_is_ended_and_the_peer_is_named(tmp_path, how):
    ending = jobs.run(losing_a_peer, 2, tmp_path, how, "blocks", awaited=[0])[0]
    assert ending.status == 1 and "Rank 1" in ending.output and "wait for ever" in ending.output
    assert not (tmp_path / "finite").exists()


def test_after_the_error_the_gpu_is_freed_and_no_partial_sum_passes_for_a_weight(tmp_path):
    ending = jobs.run(losing_a_peer, 2, tmp_path, "killed", "steps on", awaited=[0])[0]
    assert ending.status == 3 and (tmp_path / "finite").read_text() == "False", ending


def on_two_hosts(rank, folder):
    gradwire.init()
    sent = {}

    def count(step, optimizer):
        optimizer.synchronize()
        streams.synchronize()
        sent[step] = network.sent_bytes()[network.INTERFACE]

    gradients = train(dist.group.WORLD, 14, count).nbytes
    (folder / f"share{rank}").write_text(str((sent[13] - sent[3]) / 10 / gradients))


def test_more_ranks_on_a_host_send_no_more_across_the_network(tmp_path):
    shares = []
    for each in (1, 2):
        (folder := tmp_path / str(each)).mkdir()
        with jobs.hosts(2) as net:
            net.hosts *= each
            endings = jobs.run(on_two_hosts, 2 * each, folder, net=net)
        assert not any(ending.status for ending in endings), endings
        shares.append(float((folder / "share0").read_text()))
    assert shares[0] > 1 and shares[1] == pytest.approx(shares[0], rel=0.1)
