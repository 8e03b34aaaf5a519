"""The weights that are whole only while they are in use, under `shard="weights"`.

A released weight keeps its storage object, with no memory in it. So its views, and what autograd
has saved of it, are valid again once it has been fetched. The cache holds the weights that will be
read next, as far as they fit in its limit, and fetches them in that order.

A weight that the script changes, or whose address it takes, stays whole on this rank until the next
change of epoch. Its owners then take their parts from their own copies.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import chain, takewhile

import torch
from torch import Tensor

from gradwire import compat, devices, signals
from gradwire.engine.table import Record
from gradwire.plan.prefetch import ReadOrder, worth_holding
from gradwire.shards.ownership import Cut, wire_dtype
from gradwire.shards.service import WEIGHTS, Fetch, Item, Service
from gradwire.shards.spread import Unstaged

_LIMIT_SHARE, _MOST_SPARE = 1 / 8, 256 * 2**20
_by_storage: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


def default_limit(sizes: Sequence[int]) -> int:
    """Room for one weight in use and two on their way, and for more if the weights are many."""
    return max(sum(sorted(sizes)[-3:]), min(int(sum(sizes) * _LIMIT_SHARE), _MOST_SPARE))


def weight_of(tensor: Tensor) -> "Weight | None":
    """The released weight whose memory `tensor` lies in. `__torch_function__` must be off."""
    return _by_storage.get(id(tensor.untyped_storage()))


class WeightPart:
    """This rank's part of a weight."""

    def __init__(self, cut: Cut, values: Tensor, narrow: torch.dtype | None) -> None:
        self.cut, self.values = cut, values
        self._dtypes = values.dtype, wire_dtype(values.dtype, narrow)
        #: What the peers get, in host memory, and whether that is narrow.
        self.copy: tuple[devices.Download, bool] | None = None

    def dtype(self, rounded: bool) -> torch.dtype:
        return self._dtypes[rounded]

    def publish(self, rounded: bool) -> devices.Download:
        self.copy = copy = devices.Download(self.values.to(self.dtype(rounded))), rounded
        return copy[0]

    def read(self, rounded: bool) -> Sequence[Tensor]:
        copy = self.copy
        return self.cut.pieces(
            (copy[0] if copy and copy[1] == rounded else self.publish(rounded)).wait()
        )


class _Parts(dict[int, WeightPart]):
    """The service's source of weights. An item's `detail` says whether they have been rounded."""

    def read(self, item: Item) -> Sequence[Tensor]:
        return self[item.number].read(bool(item.detail))

    def allocate(self, item: Item, owner: int) -> Sequence[Tensor]:
        part = self[item.number]
        dtype, spans = part.dtype(bool(item.detail)), part.cut.spans[owner]
        return [torch.empty(high - low, dtype=dtype, device=devices.HOST) for low, high in spans]


class Weight(Unstaged):
    """`plain` is an alias of the parameter that sets off no trap."""

    def __init__(self, cache: "Cache", record: Record, plain: Tensor, part: WeightPart) -> None:
        self.cache, self.record, self.plain, self.part = cache, record, plain, part
        self.index = record.index
        self.nbytes = record.spec.nbytes
        self.storage = plain.untyped_storage()
        #: Whether its memory holds its value.
        self.present = False
        self.fetch: Fetch | None = None
        #: Where a fetch arrives, if not in the weight's own memory.
        self.staging: Tensor | None = None
        #: The calls that are using it.
        self.users = 0
        #: Whether narrow values are exact for it, and how many checkpoints it has loaded.
        self.rounded, self.loads = False, 0
        _by_storage[id(self.storage)] = self

    def allocate(self) -> Tensor:
        """Its memory, as a vector."""
        if not self.storage.nbytes():
            self.storage.resize_(self.nbytes)
        return self.record.spec.flatten(self.plain)


class Cache:
    """It holds the link's `lease`, since the weights are lost without their owners."""

    def __init__(
        self, service: Service, lease: object, limit: int | None, narrow: torch.dtype | None
    ) -> None:
        self._service, self._lease, self._asked, self._narrow = service, lease, limit, narrow
        self.weights: dict[int, Weight] = {}
        self.limit = 0
        self._parts = _Parts()
        assert len(service.sources) == WEIGHTS
        service.sources.append(self._parts)
        service.relay.allocate = self._parts.allocate
        self._order = ReadOrder()
        #: Those that take memory and may be freed, the least recently used first.
        self._held: dict[int, Weight] = {}
        #: Those that stay whole until the next epoch, each with whether an operator wrote to it.
        self._pinned: dict[Weight, bool] = {}
        self._for_node: Sequence[Weight] = ()
        #: Whether the trainable weights will change before the next pass.
        self.step_follows = True
        #: If set, it begins a new epoch whenever the script goes on to write to another weight.
        self.commit: Callable[[], None] | None = None

    def adopt(self, record: Record, plain: Tensor, cut: Cut, values: Tensor) -> Weight:
        """Release a weight of which this rank's part is `values`."""
        self._parts[record.index] = part = WeightPart(cut, values, self._narrow)
        self.weights[record.index] = weight = Weight(self, record, plain, part)
        self._free(weight)
        return weight

    def arrange(self, new: Sequence[Record]) -> None:
        self._order.extend([record.index for record in new])
        sizes = [weight.nbytes for weight in self.weights.values()]
        self.limit = default_limit(sizes) if self._asked is None else self._asked
        self._service.relay.limit = min(self.limit, default_limit(sizes))

    def acquire(self, weights: Sequence[Weight], written: Container[Weight] = ()) -> None:
        """Make these whole, until `release`."""
        backward = compat.running_backward() is not None
        training = backward or torch.is_grad_enabled() or compat.in_autograd_function()
        with signals.Hold(), self._service.lock, compat.plain_modes():
            earlier = [weight for weight, changed in self._pinned.items() if changed]
            if self.commit and written and earlier and not set(earlier) & set(weights):
                self.commit()
            for weight in weights:
                self._order.note(weight.index, backward=backward, training=training)
            for weight in weights:
                weight.users += 1
            try:
                self._fill(weights, () if written else self._upcoming(training))
                for weight in weights:
                    self._land(weight)
            except BaseException:
                self.release(weights)
                raise
            for weight in filter(written.__contains__, weights):
                self.pin(weight, written=True)

    def release(self, weights: Iterable[Weight]) -> None:
        with self._service.lock:
            for weight in weights:
                weight.users -= 1

    def pin(self, weight: Weight, *, written: bool) -> None:
        """It must be in use."""
        with self._service.lock:
            self._held.pop(weight.index, None)
            self._pinned[weight] = written or self._pinned.get(weight, False)

    def keep_for_node(self, weights: Sequence[Weight]) -> None:
        """Keep these whole for one autograd node, in place of those of the last."""
        before, self._for_node = self._for_node, ()
        self.release(before)
        if weights:
            self.acquire(weights)
            self._for_node = weights

    def end_pass(self) -> None:
        self.keep_for_node(())
        self._order.end_pass()

    def prefetch(self, until: Container[int]) -> None:
        """Begin on the next forward's weights, up to the first that is yet to be updated."""
        self._order.rewind()
        self._fill((), takewhile(lambda index: index not in until, self._upcoming(True)))

    def own_part(self, weight: Weight) -> Tensor:
        """With any change that the script has made."""
        return (
            weight.part.cut.take(weight.allocate())
            if weight in self._pinned
            else weight.part.values
        )

    def expect_load(self, weight: Weight) -> None:
        """All ranks are about to overwrite their parts."""
        with self._service.lock, signals.Hold():
            if weight.fetch is not None:
                self._service.wait(weight.fetch)
            weight.rounded, weight.loads = False, weight.loads + 1
            self._free(weight)

    def write_back(self) -> None:
        """Inside a change of epoch: owners take over what the script has changed."""
        self.keep_for_node(())
        for weight in list(self._pinned):
            self.replace(weight, weight.part.cut, self.own_part(weight))

    def replace(self, weight: Weight, cut: Cut, values: Tensor) -> None:
        """Inside a change of epoch."""
        weight.part.cut, weight.part.values = cut, values.clone()
        self.note_update(weight, rounded=False)

    def note_update(self, weight: Weight, *, rounded: bool) -> None:
        """Inside a change of epoch: this rank's part has new values."""
        weight.rounded = rounded
        weight.part.publish(rounded)
        self._free(weight)

    def forget(self, weight: Weight) -> None:
        """It is whole, and stays so."""
        self._held.pop(weight.index, None)
        self._pinned.pop(weight, None)
        del self.weights[weight.index], _by_storage[id(weight.storage)]

    def _upcoming(self, training: bool) -> Iterable[int]:
        def lasts(index: int) -> bool:
            return not (self.step_follows and self.weights[index].record.param.requires_grad)

        reads = self._order.upcoming(
            training=training, lasts=lambda i: i in self.weights and lasts(i)
        )
        return (index for index in reads if index in self.weights)

    def _fill(self, needed: Sequence[Weight], upcoming: Iterable[int]) -> None:
        def cost(index: int) -> int:
            return 0 if self.weights[index] in self._pinned else self.weights[index].nbytes

        now = [weight.index for weight in needed]
        wanted = dict.fromkeys([*now, *worth_holding(chain(now, upcoming), cost, self.limit)])
        absent = [w for w in map(self.weights.__getitem__, wanted) if not (w.present or w.fetch)]
        used = sum(weight.nbytes for weight in self._held.values()) if absent else 0
        spare = [w for w in self._held.values() if w.index not in wanted] if absent else []
        for weight in absent:
            while spare and used + weight.nbytes > self.limit:
                other = spare.pop(0)
                if other.fetch is not None and weight in needed:
                    self._service.wait(other.fetch)
                if not other.users and (other.fetch is None or other.fetch.done):
                    used -= other.nbytes
                    self._free(other)
            if used + weight.nbytes > self.limit and weight not in needed:
                return
            used += weight.nbytes
            self._start(weight)

    def _start(self, weight: Weight) -> None:
        cut, dtype, spec = weight.part.cut, weight.part.dtype(weight.rounded), weight.record.spec
        if devices.has_streams(spec.device):
            weight.staging = devices.empty_pinned((spec.elements,), dtype)
        elif dtype != spec.dtype:
            weight.staging = torch.empty(spec.elements, dtype=dtype, device=devices.HOST)
        flat = weight.allocate() if weight.staging is None else weight.staging
        places = {owner: cut.places(flat, owner) for owner in cut.owners if owner != cut.rank}
        item = Item(WEIGHTS, weight.index, weight.rounded, weight.loads)
        weight.fetch, self._held[weight.index] = self._service.fetch(item, places), weight

    def _land(self, weight: Weight) -> None:
        while not weight.present:
            if weight.fetch is None:
                self._start(weight)
            elif not weight.fetch.done:
                self._service.wait(weight.fetch)
            else:
                flat = weight.allocate()
                if (staging := weight.staging) is not None:
                    # A copy that also casts would do that on the host, and wait.
                    if staging.dtype != flat.dtype:
                        staging = staging.to(flat.device, non_blocking=True)
                    flat.copy_(staging, non_blocking=True)
                weight.part.cut.put(weight.part.values, flat)
                weight.present, weight.fetch, weight.staging = True, None, None
        if weight.index in self._held:
            self._held[weight.index] = self._held.pop(weight.index)

    def _free(self, weight: Weight) -> None:
        weight.present, weight.fetch, weight.staging = False, None, None
        self._held.pop(weight.index, None)
        self._pinned.pop(weight, None)
        if not weight.users and weight.storage.resizable():
            weight.storage.resize_(0)
