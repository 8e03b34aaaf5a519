"""The calls of a store. Each checks all its arguments before anything changes."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import codecs
from gradwire.comm.codecs import Codec
from gradwire.errors import UsageError
from gradwire.kvstore import arguments, states, update_rules
from gradwire.kvstore.arguments import Batch, Key, Keys, KeySpec, Values
from gradwire.kvstore.update_rules import UpdateRule
from gradwire.updater import State


class Handle:
    """A call that may still be running. Its `out` holds the result once `wait` has returned."""

    def wait(self) -> None:
        """Block until the call is done, and raise if it has failed."""

    def is_completed(self) -> bool:
        """Whether `wait` would return at once."""
        return True


class KVStore(ABC):
    """Tensors by key, which workers push to and pull from. Make one with `create`.

    `key` is an int or a str, or a list of them. A `value` or an `out` is a tensor, or a list with
    one for each device; for a list of keys, it is a list of those. A higher `priority` travels
    sooner, and never changes a result. With `async_op=True`, a call returns a `Handle`.
    """

    def __init__(self, type: str, rank: int, size: int) -> None:
        self._type, self._rank, self._size = type, rank, size
        self._specs: dict[Key, KeySpec] = {}
        self._rule: UpdateRule = update_rules.REPLACE
        self._codec: Codec | None = None
        self._closed = False

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def num_workers(self) -> int:
        return self._size

    def init(self, key: Keys, value: Values) -> None:
        """Store a copy of rank 0's value. All workers must call it, in the same order."""
        self._check_open()
        new = arguments.first_values(self._specs, key, value)
        with compat.plain_modes():
            self._init(new)
        self._specs |= {one: arguments.spec_of(tensor) for one, tensor in new.items()}

    def push(self, key: Keys, value: Values, priority: float = 0) -> None:
        """Send values, which are summed and then replace or update the stored ones. It does not
        wait for other workers, and the tensors may be changed as soon as it returns.
        """
        values = self._pushed(key, value)
        self._run(values, None, priority, waits=False)

    def pull(
        self,
        key: Keys,
        out: Values | None = None,
        priority: float = 0,
        ignore_sparse: bool = True,
        *,
        async_op: bool = False,
    ) -> Handle | None:
        """Copy the stored values to `out`, with this worker's earlier pushes in them.

        A sparse `out` gets the rows that are not zero, whatever `ignore_sparse` says.
        """
        outs = self._batch(key, out, "out")
        return _ended(self._run(None, outs, priority, waits=not async_op), async_op)

    def pushpull(
        self,
        key: Keys,
        value: Values,
        out: Values | None = None,
        priority: float = 0,
        *,
        async_op: bool = False,
    ) -> Handle | None:
        """Push, and then pull. Without `out`, the result overwrites every tensor of `value`."""
        values = self._pushed(key, value)
        outs = values if out is None else self._batch(key, out, "out")
        return _ended(self._run(values, outs, priority, waits=not async_op), async_op)

    def broadcast(self, key: Keys, value: Values, out: Values, priority: float = 0) -> None:
        """Init, and then pull."""
        new = arguments.first_values(self._specs, key, value)
        arguments.batch({k: arguments.spec_of(v) for k, v in new.items()}, key, out, "out")
        _check_priority(priority)
        self.init(key, value)
        self.pull(key, out, priority)
        if self._type == "dist_async":
            # A quick worker's first push must not get into what a slow one pulls.
            self.barrier()

    def row_sparse_pull(
        self,
        key: Keys,
        out: Values | None = None,
        priority: float = 0,
        row_ids: object = None,
        *,
        async_op: bool = False,
    ) -> Handle | None:
        """Pull some rows of keys whose first value was sparse. `out` keeps the whole shape.

        A key's `row_ids` are one list or tensor of row numbers, or one for each of its outs.
        """
        self._batch(key, out, "out")
        _check_priority(priority)
        keys, outs = arguments.pair(key, out, "out")
        wanted: list[tuple[Key, Tensor, Tensor]] = []
        for one, given, ids in zip(
            keys, outs, arguments.pair(key, row_ids, "row_ids")[1], strict=True
        ):
            tensors = arguments.tensors(one, given, "out")
            rows = arguments.row_ids(one, self._specs[one], ids, len(tensors))
            wanted += [(one, *pair) for pair in zip(rows, tensors, strict=True)]
        with compat.plain_modes():
            handle = self._pull_rows(wanted, float(priority))
        return _ended(handle, async_op)

    def set_optimizer(self, name: str | Callable[..., Optimizer], **params: Any) -> None:
        """Have pushes update the stored values, and discard the states of any earlier optimizer.

        `name` is "sgd" or "adam", with MXNet's settings as `params`; one worker may set these
        for all. Or it is a torch optimizer's class or another factory, which gets a list of
        tensors and `params`; then all workers must call this.
        """
        self._check_open()
        if isinstance(name, str):
            self._use(update_rules.MXNetOptimizer(name, params))
        elif callable(name):
            self._use(
                update_rules.TorchOptimizer(name, params, in_parts=self._type.startswith("dist"))
            )
        else:
            raise UsageError(
                f"set_optimizer takes a name or a factory, not {type(name).__name__}. The "
                "store makes its own optimizers, as in set_optimizer(torch.optim.SGD, lr=0.1)."
            )

    def set_updater(self, updater: Callable[[Key, Tensor, Tensor], object]) -> None:
        """Have each push call `updater(key, pushed, stored)`, which changes `stored` in place.

        All workers must call it. In a distributed store it sees a large key in parts.
        """
        self._check_open()
        if not callable(updater):
            raise UsageError(
                f"set_updater takes a function of (key, pushed, stored), not {updater!r}."
            )
        self._use(update_rules.UserFunction(updater))

    def set_gradient_compression(self, params: Mapping[str, Any]) -> None:
        """Quantise this worker's pushes, as in `{"type": "2bit", "threshold": 0.5}`, or "1bit"."""
        self._check_open()
        if self._type == "local":
            raise UsageError('A "local" store sends nothing to compress. Create a "device" store.')
        if not isinstance(params, Mapping) or params.keys() - {"type", "threshold"}:
            raise UsageError(
                f'Give compression as {{"type": "2bit", "threshold": 0.5}}, not {params!r}.'
            )
        self._codec = codecs.with_threshold(params.get("type"), params.get("threshold", 0.5))

    def save_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Write the optimizer's states of all keys, without the values. One worker is enough."""
        name = self._optimizer_name()
        states.save(Path(path), name, self._states())

    def load_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Replace the states by a file's, from any number of workers. One worker is enough."""
        found = states.load(Path(path), self._optimizer_name(), self._specs)
        with compat.plain_modes():
            self._load(found)

    def barrier(self) -> None:
        """Wait until all workers have called it, and all their earlier pushes have arrived."""
        self._check_open()

    def close(self) -> None:
        """Serve the other workers until they are done too, and free the store.

        This also happens when the store is no longer used, or the process ends.
        """
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        if error is not None:
            self._abandon(f"Rank {self._rank} stopped with {error!r}")
        self.close()

    def __repr__(self) -> str:
        return f"<KVStore {self._type}, rank {self._rank} of {self._size}, {len(self._specs)} keys>"

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This store has been closed. Create another.")

    def _abandon(self, reason: str) -> None:  # noqa: B027
        """Tell the other workers that this one will not finish."""

    def _current(self) -> UpdateRule:
        return self._rule

    def _optimizer_name(self) -> str:
        self._check_open()
        if not (name := self._current().name):
            raise UsageError(
                "The store has no optimizer, and so no states. Call set_optimizer first."
            )
        return name

    def _batch(self, key: Keys, tensors: Values | None, what: str) -> Batch:
        self._check_open()
        return arguments.batch(self._specs, key, tensors, what)

    def _pushed(self, key: Keys, value: Values) -> Batch:
        """The checked values of a push."""
        values, rule = self._batch(key, value, "value"), self._current()
        if self._type == "dist_async" and rule is update_rules.REPLACE:
            raise UsageError(
                "In a dist_async store each push is an update, so it needs a rule for that. "
                "Call set_optimizer or set_updater first."
            )
        for index, one in enumerate(values.keys) if rule.name or self._codec else ():
            if not self._specs[one].dtype.is_floating_point:
                need = "An optimizer" if rule.name else "Compression"
                raise UsageError(
                    f"{need} needs floats, and key {one!r} is {self._specs[one].dtype}."
                )
            if self._codec and any(tensor.is_sparse for tensor in values.all_of(index)):
                raise UsageError(
                    f"Compression needs dense values, and that of key {one!r} is sparse."
                )
        return values

    def _run(
        self, values: Batch | None, outs: Batch | None, priority: float, *, waits: bool
    ) -> Handle:
        _check_priority(priority)
        with compat.plain_modes():
            return self._exchange(values, outs, float(priority), waits)

    @abstractmethod
    def _init(self, new: Mapping[Key, Tensor]) -> None: ...

    @abstractmethod
    def _exchange(
        self, values: Batch | None, outs: Batch | None, priority: float, waits: bool
    ) -> Handle:
        """Push, pull, or both. `waits` says that the values stay as they are until it is done."""

    @abstractmethod
    def _pull_rows(self, wanted: Sequence[tuple[Key, Tensor, Tensor]], priority: float) -> Handle:
        """Each of `wanted` is a key, its row numbers, and an out."""

    @abstractmethod
    def _use(self, rule: UpdateRule) -> None: ...

    @abstractmethod
    def _states(self) -> dict[Key, State]: ...

    @abstractmethod
    def _load(self, found: Mapping[Key, State]) -> None: ...


def _ended(handle: Handle, async_op: bool) -> Handle | None:
    if async_op:
        return handle
    handle.wait()
    return None


def _check_priority(priority: object) -> None:
    if not isinstance(priority, Real) or not math.isfinite(priority):
        raise UsageError(
            f"priority must be a number, not {type(priority).__name__} {priority!r:.40}."
        )
