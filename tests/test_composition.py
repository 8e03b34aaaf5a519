"""The table of docs/combinations.md, pair by pair, and seeded draws of many options at once.

The oracle is one process that plays all ranks on flat vectors. It also applies the rules of the
options that change the result: compression, local steps and dist_async. So those too are held to
rounding, in float64.
"""

import contextlib
import copy
import os
import random
import re
import time
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fleet import Fleet
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import gradwire
from gradwire.comm.codecs import BLOCK, CODECS, padded
from gradwire.data.sampler import deal
from gradwire.errors import UsageError
from gradwire.loading import balancer
from gradwire.local.settings import LocalSettings
from gradwire.plan.schedule import part_bounds
from oracle import forced
from ranks import patched

PAGE = Path(__file__).parents[1] / "docs/combinations.md"
DRAWS = int(os.environ.get("DRAWS", "24"))
STEPS, BATCH, MICRO_BATCH, MOMENTUM, MAX_NORM = 9, 1536, 96, 0.5, 0.05
LOCAL = LocalSettings(4)
#: The steps, from 0, in which a gradient overflows, a rank dies, and a saved run goes on.
OVERFLOW, DEATH, RESUME = 2, 4, 7

#: The table's rows, by a word that only that row's title has.
OPTIONS = {
    "`gradwire run`": "class",
    '"bf16"': "bf16",
    '"2bit"': "2bit",
    "local_steps": "local",
    "dist_async": "async",
    "shard_optimizer": "shard_optimizer",
    '"gradients"': "gradients",
    '"weights"': "weights",
    "mirror": "mirror",
    "Subspace": "subspace",
    "ElasticJob": "elastic",
    "GlobalLoader": "balance",
    "torch.compile": "compile",
    "Clipping": "clip",
    "GradScaler": "scaler",
    "Several ranks": "hosts",
}
#: The options that are arguments of the optimizer or the class.
ARGUMENTS = {
    **{name: ("compression", name) for name in CODECS},
    "local": ("local_steps", LOCAL.steps),
    "async": ("kvstore", "dist_async"),
    "shard_optimizer": ("shard_optimizer", True),
    "gradients": ("shard", "gradients"),
    "weights": ("shard", "weights"),
}
#: What a refusal calls an option, where that is not its name here.
WORDS = {"class": "Distributed", "async": "dist_async", "local": "local_steps"}
WORDS |= {"gradients": "shard", "weights": "shard", "balance": "GlobalLoader"}


def read_table():
    """The mark of each pair. A star points to a note, and changes nothing here."""
    rows = re.findall(r"(?m)^\| \d+\. (.+?) \|(.*)\|$", PAGE.read_text())
    names = [name for title, _ in rows for word, name in OPTIONS.items() if word in title]
    assert len(rows) == len(names) and sorted(names) == sorted(OPTIONS.values())
    return {
        (names[column], names[row]): cells.split("|")[column].strip(" \\*")
        for row, (_, cells) in enumerate(rows)
        for column in range(row)
    }


TABLE = read_table()


@dataclass(frozen=True)
class Case:
    """`options` may also hold "fp16", "accumulate" and "resume". `path` is a mode of `forced`."""

    options: tuple[str, ...]
    path: str = "sliced"
    ranks: int = 2

    def __contains__(self, option):
        return option in self.options

    def __str__(self):
        return "+".join(self.options)

    @property
    def size(self):
        """GlobalLoader deals to the whole pool of four, and an elastic job loses one of three."""
        if "elastic" in self:
            return 3
        return 4 if "balance" in self else 3 if "hosts" in self else self.ranks

    @property
    def mode(self):
        return "two_levels" if "hosts" in self else self.path

    @property
    def arguments(self):
        return dict(ARGUMENTS[option] for option in self.options if option in ARGUMENTS)

    @property
    def rounds_weights(self):
        return {"shard", "compression"} <= self.arguments.keys()

    @property
    def pieces(self):
        return 2 if "accumulate" in self else 1

    @property
    def rate(self):
        return 2.0 if "subspace" in self else 0.3

    def rounded(self, weights):
        """Under shard, owners update master weights, and the model has those in 16 bits."""
        narrow = torch.bfloat16 if "bf16" in self else torch.float16
        return weights.to(narrow).double() if self.rounds_weights else weights

    def overflows(self, rank, step):
        """Local steps count a skipped step late, so there the oracle has all hosts skip it."""
        return "scaler" in self and step == OVERFLOW and (rank == 1 or "local" in self)


@pytest.fixture(autouse=True)
def _one_thread():
    """The oracle's products are small, and its threads would spin beside the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def build(case):
    torch.manual_seed(0)
    blocks = [(nn.Linear(n, 64), nn.GELU(), nn.LayerNorm(64)) for n in (16, 64, 64)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(64, 16))
    return gradwire.Subspace(model.double(), 3000) if "subspace" in case else model.double()


def data():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(STEPS * BATCH, 16, generator=generator, dtype=torch.float64)


def part_of(inputs, step, shares, rank):
    return inputs[deal(np.arange(BATCH) + step * BATCH, shares, rank)]


def loss_of(model, x):
    return (model(x) - x.flip(1)).square().mean()


class Oracle:
    """One process. `shares` has each rank's count of samples, for each step."""

    def __init__(self, case, shares):
        self.case, self.shares, self.inputs, self.model = case, shares, data(), build(case)
        self.start = parameters_to_vector(self.model.parameters()).detach()
        self.codec, self.residuals = CODECS.get(case.arguments.get("compression")), {}

    def weights(self):
        if "local" in self.case:
            return self._with_local_steps()
        return self._in_turns() if "async" in self.case else self._together()

    def _together(self):
        case, weights, velocity = self.case, self.start.clone(), torch.zeros_like(self.start)
        for step, shares in enumerate(self.shares):
            if case.overflows(1, step) or len(shares) != len(self.shares[max(0, step - 1)]):
                self.residuals.clear()
            if case.overflows(1, step):
                continue
            if self.codec and not case.rounds_weights:
                sums = [self._sum(weights, step, host) for host in self._hosts(len(shares))]
                gradient = self._coded_gradient(sums, len(shares))
            else:
                whole_batch = self.inputs[step * BATCH :][:BATCH]
                gradient = self._gradient(case.rounded(weights) if step else weights, whole_batch)
            self._update(weights, velocity, self._clipped(gradient))
        return weights

    def _in_turns(self):
        weights, velocity = self.start.clone(), torch.zeros_like(self.start)
        for step, shares in enumerate(self.shares):
            if "resume" in self.case and step == RESUME:
                self.residuals.clear()
            for rank in (r for r in range(len(shares)) if not self.case.overflows(r, step)):
                gradient = self._clipped(self._sum(weights, step, [rank]))
                if self.codec:
                    gradient = self._coded_mean(rank, [gradient.float()], 1)
                self._update(weights, velocity, gradient)
        return weights

    def _with_local_steps(self):
        hosts = self._hosts(self.case.size)
        weights = self.start.repeat(len(hosts), 1)
        anchor, velocity = self.start.clone(), torch.zeros_like(weights)
        momentum, flights = torch.zeros_like(anchor), {}
        parts = [
            slice(*ends) for ends in pairwise(part_bounds(len(anchor), LOCAL.fragments, BLOCK))
        ]

        def mean_change(part):
            changes = (anchor - weights)[:, part]
            sums = [len(host) * change for host, change in zip(hosts, changes, strict=True)]
            if self.codec:
                return self._coded_mean(part.start, sums, self.case.size)
            return sum(sums) / self.case.size

        def land(step):
            part, sent, change, (rate, outer) = flights.pop(step)
            momentum[part] = outer * momentum[part] + change
            anchor[part] -= rate * (change + outer * momentum[part])
            weights[:, part] = anchor[part] + LOCAL.kept * (weights[:, part] - sent)

        def count(step):
            if step in flights:
                land(step)
            part, outer = parts[LOCAL.due(step)], LOCAL.outer((step - 1) // LOCAL.steps)
            flights[step + LOCAL.delay] = part, weights[:, part].clone(), mean_change(part), outer

        for step in (step for step in range(STEPS) if not self.case.overflows(0, step)):
            gradients = torch.zeros_like(weights)
            for piece in range(pieces := self.case.pieces):
                for gradient, own, host in zip(gradients, weights, hosts, strict=True):
                    gradient += self._sum(own, step, host, piece, pieces) / len(host)
                # A step that the scaler has skipped is counted after the next backward pass.
                if piece == 0 and self.case.overflows(0, step - 1):
                    count(step)
            self._update(weights, velocity, torch.stack(list(map(self._clipped, gradients))))
            count(step + 1)
        land(STEPS + LOCAL.delay)
        return anchor - torch.cat(list(map(mean_change, parts)))

    def _hosts(self, size):
        count = 2 if "hosts" in self.case else size
        return [range(first, size, count) for first in range(count)]

    def _gradient(self, weights, x):
        vector_to_parameters(weights.clone(), params := list(self.model.parameters()))
        return parameters_to_vector(torch.autograd.grad(loss_of(self.model, x), params))

    def _sum(self, weights, step, ranks, piece=0, pieces=1):
        """Each rank's gradient counts by its samples, so the mean of all is the whole batch's."""
        shares = self.shares[step]
        parts = [part_of(self.inputs, step, shares, rank).chunk(pieces)[piece] for rank in ranks]
        return sum(self._gradient(weights, x) * len(x) * len(shares) / BATCH for x in parts)

    def _clipped(self, gradient):
        if "clip" not in self.case:
            return gradient
        assert gradient.norm() > MAX_NORM
        return gradient * MAX_NORM / (gradient.norm() + 1e-6)

    def _update(self, weights, velocity, gradient):
        weights.sub_(velocity.mul_(MOMENTUM).add_(gradient), alpha=self.case.rate)

    def _coded_gradient(self, sums, size):
        """So small a model is one slice: its tensors, last first, each padded to whole blocks."""
        counts = [param.numel() for param in self.model.parameters()]
        slices = [
            torch.cat([F.pad(t, (0, -len(t) % BLOCK)) for t in each.split(counts)[::-1]])
            for each in sums
        ]
        means = self._coded_mean("", slices, size).split([padded(n) for n in counts[::-1]])
        return torch.cat([mean[:n] for mean, n in zip(means[::-1], counts, strict=True)])

    def _coded_mean(self, key, sums, size):
        """Each host sends each owner its part, coded. The owner codes the sum for all."""
        length, hosts = len(sums[0]), len(sums)
        owed = self.residuals.setdefault(key, torch.zeros(hosts, padded(length)))
        owed[:, :length] += torch.stack(sums)
        means = []
        for owner, ends in enumerate(pairwise(part_bounds(padded(length), hosts, BLOCK))):
            part = owed[:, slice(*ends)]
            for sender in (each for each in range(hosts) if each != owner):
                part[owner] += self._sent(part[sender])
            means.append(self._sent(part[owner]) * (1 / size))
        return torch.cat(means)[:length].double()

    def _sent(self, owed):
        """What arrives. The rest stays in `owed`."""
        arrived = torch.empty_like(owed)
        if len(owed):
            self.codec.decode(self.codec.encode(owed), arrived)
        return arrived


class Rank:
    """A training script with a case's options, on the pool's `group` or in an elastic `job`."""

    def __init__(self, case, rank, options, group=None, job=None):
        self.case, self.rank, self.group, self.job = case, rank, group, job
        self.options = options | case.arguments | {"process_group": group}
        self.inputs, self.shares = data(), {}
        self.scaler = torch.amp.GradScaler("cpu", enabled="scaler" in case)
        self._wrap()
        self.loader = self._loader() if job or "balance" in case else None

    def _wrap(self):
        case = self.case
        self.net = self.model = build(case)
        if "mirror" in case:
            gradwire.mirror(self.model, "deep" if "accumulate" in case else "cheap")
        self.optimizer = torch.optim.SGD(self.model.parameters(), case.rate, MOMENTUM)
        if "class" in case:
            self.net = self.owner = gradwire.DistributedDataParallel(self.model, **self.options)
        else:
            self.owner = gradwire.DistributedOptimizer(self.optimizer, self.model, **self.options)
            self.optimizer = self.owner
        if "compile" in case:
            counters.clear()
            self.net = torch.compile(self.net, backend="aot_eager")

    def _loader(self):
        options = {"batch_size": BATCH, "shuffle": False, "balance": "balance" in self.case}
        options |= {"micro_batch_size": MICRO_BATCH} if "compile" in self.case else {}
        return gradwire.GlobalLoader(
            range(STEPS * BATCH), self.optimizer, collate_fn=self.inputs.__getitem__, **options
        )

    def train(self):
        if self.loader is not None:
            for batch in self.loader:
                step = self.loader.state_dict()["position"] // BATCH - 1
                # A step that had ended before the fault keeps its update, if it is made again.
                if step >= DEATH or step not in self.shares:
                    self.shares[step] = list(batch.shares)
                self._take_turn(step, batch)
                if self.job and step == DEATH - 1 and "local" not in self.case:
                    self._lose_a_rank()
            return
        for step in range(STEPS):
            if "resume" in self.case and step == RESUME:
                self._resume()
            self.shares[step] = [BATCH // self.case.size] * self.case.size
            self._take_turn(step, self._pieces(step))

    def _pieces(self, step):
        x = part_of(self.inputs, step, self.shares[step], self.rank)
        if "accumulate" in self.case:
            first, x = x.chunk(2)
            with self.owner.no_sync():
                yield first
        yield x

    def _take_turn(self, step, pieces):
        """Asynchronous ranks take turns here, which makes their result exact too."""
        if "async" not in self.case:
            return self._step(step, pieces)
        for turn in range(self.case.size):
            if turn == self.rank:
                self.owner.synchronize()
                self._step(step, pieces)
            dist.barrier(self.group)

    def _step(self, step, pieces):
        case, optimizer = self.case, self.optimizer
        optimizer.zero_grad()
        factor = torch.inf if case.overflows(self.rank, step) else 1 / case.pieces
        for x in pieces:
            self.scaler.scale(loss_of(self.net, x) * factor).backward()
        if "clip" in case:
            self.scaler.unscale_(optimizer)
            if step % 2 or "class" in case:
                nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            else:
                optimizer.clip_grad_norm_(MAX_NORM)
        self.scaler.step(optimizer)
        self.scaler.update()

    def _lose_a_rank(self):
        self.owner.synchronize()
        self.job.gather(None)
        if self.rank == 2:
            # By then the others are in the next step, which they cannot finish.
            time.sleep(0.05)
            os._exit(9)

    def _resume(self):
        self.owner.consolidate_state_dict()
        saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        self.owner.close()
        self._wrap()
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])

    def result(self):
        self._assert_that_the_options_act()
        assert not [found for found in self.owner.findings if found.severity == "error"]
        self.owner.consolidate_state_dict()
        weights = parameters_to_vector(self.model.parameters()).detach()
        return weights, [self.shares[step] for step in range(STEPS)]

    def _assert_that_the_options_act(self):
        """These options leave the weights alone, so the oracle cannot tell if they were dropped."""
        case, size = self.case, sum(param.numel() for param in self.model.parameters())
        if {"shard", "shard_optimizer"} & case.arguments.keys():
            held = [each for state in self.optimizer.state.values() for each in state.items()]
            assert sum(value.numel() for key, value in held if key == "momentum_buffer") < size
        if "compile" in case:
            # A freed weight breaks the graph, and dynamo then runs a whole Sequential eagerly.
            assert counters["stats"]["unique_graphs"] or "weights" in case
        elif "mirror" in case:
            assert gradwire.memory.report(self.model).dropped
        if "balance" in case:
            assert any(len(set(shares)) > 1 for shares in self.shares.values()), self.shares


@contextlib.contextmanager
def _path(case, rank):
    """To the balancer, rank 0 takes twice as long as the others, however busy this machine is."""
    mode = "/".join(filter(None, [case.arguments.get("shard"), case.mode]))
    timing = patched(balancer, "median", lambda _: 1.0 if rank else 2.0)
    with timing, forced(mode, rank, 2**14) as options:
        yield options


def in_the_pool(group, case):
    with _path(case, group.rank()) as options:
        rank = Rank(case, group.rank(), options, group)
        rank.train()
        result = rank.result()
        if "class" not in case:
            rank.owner.close()
        return result


def in_an_elastic_job(log, case):
    job, seat = gradwire.ElasticJob(timeout=30), int(os.environ["RANK"])
    with _path(case, seat) as options:
        rank = Rank(case, seat, options, job=job)
        job.run(rank.train, rank.loader, scaler=rank.scaler)
        return rank.result()


def assert_the_oracles_weights(case, ranks, folder):
    if "elastic" in case:
        with Fleet(in_an_elastic_job, folder, case.size, case=case) as job:
            members = job.start_all()
            if "local" not in case:
                victim = members.pop()
                assert victim.status() == 9, victim.output
            results = [member.result() for member in members]
    else:
        results = ranks.run(in_the_pool, case.size, case)
    found, shares = results[0]
    assert all(torch.equal(weights, found) for weights, _ in results)
    oracle = Oracle(case, shares)
    expected = oracle.weights()
    errors = (found - expected).abs() - (case.rounded(expected) - expected).abs()
    # The oracle rounds those weights, but not the gradients that reach their owners.
    tolerance = 5e-3 if case.rounds_weights else 1e-6
    assert errors.norm() / (expected - oracle.start).norm() < tolerance


def refusal(group, case):
    """The error's message. `group` is a log in an elastic job."""
    job = gradwire.ElasticJob() if "elastic" in case else None
    with pytest.raises((UsageError, TypeError)) as raised:
        Rank(case, 0, {}, None if job else group, job)
    # Python itself names an argument that the class does not have.
    assert raised.type is UsageError or "unexpected keyword" in str(raised.value)
    return str(raised.value)


def marked(mark):
    cases = [Case(pair) for pair, found in TABLE.items() if found == mark]
    return [param(case, slow=mark == "yes" and not is_quick(case)) for case in cases]


def param(case, *, slow):
    return pytest.param(case, marks=[pytest.mark.slow] * slow, id=str(case))


def is_quick(case):
    """The default run has the pairs of arguments, and one pair each of the loader and the job."""
    chosen = ("2bit+elastic", "gradients+balance")
    return set(case.options) <= {"class", *ARGUMENTS} or str(case) in chosen


@pytest.mark.parametrize("case", marked("yes"))
def test_a_pair_that_combines_gives_the_oracles_weights(ranks, tmp_path, case):
    assert_the_oracles_weights(case, ranks, tmp_path)


@pytest.mark.parametrize("case", marked("no"))
def test_a_pair_that_does_not_combine_is_refused_by_name(ranks, tmp_path, case):
    if "elastic" in case:
        with Fleet(refusal, tmp_path, 1, case=case) as job:
            messages = [job.start(0).result()]
    else:
        messages = ranks.run(refusal, case.size, case)
    for message in messages:
        assert all(WORDS.get(option, option) in message for option in case.options), message


def test_all_other_pairs_are_two_values_of_one_argument():
    others = {pair: mark for pair, mark in TABLE.items() if mark not in ("yes", "no")}
    assert others == {pair: "-" for pair in TABLE if _set_one_argument(pair)}


def _set_one_argument(pair):
    return set(pair) <= ARGUMENTS.keys() and len(Case(pair).arguments) == 1


def draw(seed):
    """Up to seven options, any two of which combine. Those that need more setup are left out."""
    dice, chosen = random.Random(seed), []
    quick = [name for name in OPTIONS.values() if name not in ("compile", "elastic", "balance")]
    for option in dice.sample(quick, 7):
        pairs = combinations(sorted([*chosen, option], key=quick.index), 2)
        if all(TABLE[pair] == "yes" for pair in pairs):
            chosen.append(option)
    chosen = [dice.choice(["bf16", "fp16"]) if each == "bf16" else each for each in chosen]
    extras = ["accumulate"] if {"class", "local"} & {*chosen} else ["accumulate", "resume"]
    chosen += [extra for extra in extras if dice.random() < 0.6]
    path = dice.choice(["inline", "sliced", "baseline", "collective"])
    return Case(tuple(chosen), path, dice.choice([2, 3]))


@pytest.mark.parametrize("case", [param(draw(seed), slow=seed > 3) for seed in range(DRAWS)])
def test_many_options_at_once_give_the_oracles_weights(ranks, tmp_path, case):
    assert_the_oracles_weights(case, ranks, tmp_path)
