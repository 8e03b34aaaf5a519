"""`kvstore="dist_async"`: the weights live in a store, where each rank's gradient is an update.

`step()` pushes this rank's gradients with its optimizer's settings, and pulls the weights as they
then are. It waits for the network, and for no other rank.
"""

import json
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import collectives, heap
from gradwire.comm.codecs import CODECS
from gradwire.errors import UsageError
from gradwire.health.probe import checksum
from gradwire.kvstore import arguments, stocking
from gradwire.kvstore.arguments import Key
from gradwire.kvstore.client import Client
from gradwire.kvstore.node import Node
from gradwire.kvstore.updaters import Updater
from gradwire.sync import pieces, registry, replicas, subspaces
from gradwire.updater import State

OPTION = 'kvstore="dist_async"'
# A key that every step pushes, whichever parameters have gradients.
_CLOCK = -1


class _Step(Updater):
    """The user's optimizer, with the settings that come with each push."""

    name = "optimizer"

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        if key != _CLOCK:
            pieces.step(self._optimizer, extra, [(stored, pushed.to_dense(), state)])


class Served:
    """Making one is a collective call. A parameter's key is its place in the optimizer."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        group: dist.ProcessGroup,
        *,
        compression: str | None,
        max_staleness: int | None,
        timeout: float,
    ) -> None:
        self._model, self._optimizer, self._staleness = model, optimizer, max_staleness
        self._codec = CODECS[compression] if compression else None
        self._named = dict(registry.named_parameters(model, optimizer))
        self._keys: dict[int, int] = {}
        self.whole = pieces.Whole(optimizer)
        #: Each weight's checksum after the last pull, and whether the script may change it now.
        self._pulled: dict[int, Tensor] = {}
        self._loading = True
        heap.keep_warm()
        with compat.plain_modes():
            self._node = node = Node(group, timeout, self, asynchronous=True)
            self.link, self._client = node.link, Client(node)
            params, buffers = list(self._named.values()), list(model.named_buffers())
            settings = {
                "max_staleness": max_staleness,
                "The optimizer's class": type(optimizer).__name__,
            }
            replicas.check_alike(self.link, params, buffers, settings)
            collectives.broadcast(
                self.link,
                [tensor for _, tensor in [*params, *buffers]],
                "received the starting weights",
            )
            subspaces.start_from_first(self.link, model)
            node.use(_Step(optimizer))
            stocking.init(node, {_CLOCK: torch.zeros(1, device="cpu")})
        self.add_parameters()
        self.load()
        optimizer.register_load_state_dict_post_hook(partial(_after_load, weakref.ref(self)))
        self.link.waited = 0.0

    def add_parameters(self) -> None:
        """Take in any that are new to the optimizer. Then it is a collective call."""
        if new := {id(param): param for param in self._params() if id(param) not in self._keys}:
            self._named = dict(registry.named_parameters(self._model, self._optimizer))
            self._keys |= {name: len(self._keys) + place for place, name in enumerate(new)}
            with compat.plain_modes():
                stocking.init(self._node, {self._keys[name]: param for name, param in new.items()})
                self._pull(list(new.values()))
                self._node.barrier("add_param_group")

    def load(self) -> None:
        """Move the state that the optimizer holds to the store. This is a collective call."""
        states = {self._keys[id(p)]: dict(self._optimizer.state.get(p, {})) for p in self._params()}
        with compat.plain_modes():
            stocking.load_states(
                self._node,
                {
                    k: {n: v.to_dense() if isinstance(v, Tensor) else v for n, v in s.items()}
                    for k, s in states.items()
                },
            )
            self._node.barrier("load_state_dict")
        self._optimizer.state.clear()
        self._loading = True

    def step(self) -> None:
        pieces.check(self._optimizer, OPTION)
        self.add_parameters()
        client, entries = self._client, self._node.entries
        with compat.plain_modes():
            self._heed_changes()
            self._loading = False
            pulls, bounded = [], self._staleness is not None
            for group in self._optimizer.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                keys = [self._keys[id(param)] for param in params]
                grads = arguments.batch(
                    entries, keys, [p.grad.to_dense() for p in params], "gradient"
                )
                outs = None if bounded else arguments.batch(entries, keys, params, "parameter")
                extra = json.loads(json.dumps(pieces.settings(group), default=_plain))
                pulls.append(
                    client.exchange(grads, outs, waits=True, codec=self._codec, extra=extra)
                )
            if self._staleness is not None:
                # The clock follows the gradients, so whoever sees it has them too.
                self._node.settle()
                client.exchange(
                    arguments.batch(entries, _CLOCK, torch.zeros(1, device="cpu"), ""), None
                )
                client.wait_for_slowest((_CLOCK,), self._staleness)
            for pull in filter(None, pulls):
                pull.wait()
            self._pull(
                [p for p in self._params() if bounded or (p.grad is None and p.requires_grad)]
            )
            self._note(
                [param for param in self._params() if param.grad is not None and not bounded]
            )
        compat.mark_stepped(self._optimizer)

    def refresh(self) -> None:
        """Pull the weights as they are now."""
        with compat.plain_modes():
            self._heed_changes()
            self._pull(list(self._params()))

    def align(self) -> None:
        """Give all ranks the store's weights and rank 0's buffers. This is a collective call."""
        with compat.plain_modes():
            self._heed_changes()
            self._node.barrier("consolidate_state_dict")
            self._pull(list(self._params()))
            collectives.broadcast(
                self.link, list(self._model.buffers()), "received the starting weights"
            )
            self._node.barrier("consolidate_state_dict")

    def gather(self) -> dict[Tensor, State]:
        """Align the ranks, and fetch every parameter's whole state. This is a collective call."""
        self.align()
        with compat.plain_modes():
            states = stocking.fetch_states(self._node)
            self._node.barrier("consolidate_state_dict")
        return {p: states[self._keys[id(p)]] for p in self._params() if self._keys[id(p)] in states}

    def describe(self) -> Mapping[str, Any]:
        bound = "no bound" if self._staleness is None else f"at most {self._staleness} steps"
        route = self._codec.name if self._codec else "dense"
        return {
            "wait_seconds": self.link.waited,
            "bytes_sent": self.link.data.bytes_sent,
            "routes": {self._named[name][0]: route for name in self._keys},
            "plan": f"asynchronous: each push is an update at the store; lead: {bound}",
            "reason": f"{OPTION}, so step() waits for its own push and pull alone.",
        }

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self._optimizer.param_groups for param in group["params"])

    def _pull(self, params: list[Tensor]) -> None:
        outs = arguments.batch(
            self._node.entries, [self._keys[id(p)] for p in params], params, "parameter"
        )
        if params and (pull := self._client.exchange(None, outs)):
            pull.wait()
        self._note(params)

    def _note(self, params: list[Tensor]) -> None:
        self._pulled |= {id(param): checksum(param) for param in params}

    def _heed_changes(self) -> None:
        """The next pull would silently undo what the script has done to a weight."""
        changed = [p for p in self._params() if not torch.equal(checksum(p), self._pulled[id(p)])]
        if changed and not self._loading:
            raise UsageError(
                f"Parameter {self._named[id(changed[0])][0]} was changed outside step(), but with "
                f"{OPTION} the store owns the weights.\nLoad weights before the first step, or "
                "together with optimizer.load_state_dict(). Constrain them by a parametrization."
            )
        if changed:
            stocking.overwrite(self._node, {self._keys[id(param)]: param for param in changed})
            self._note(changed)


def _after_load(served: "weakref.ref[Served]", _: Optimizer) -> None:
    if (alive := served()) is not None:
        alive.load()


def _plain(value: Any) -> Any:
    """A setting may be a tensor. What else JSON cannot hold is the script's own, and stays here."""
    return value.item() if hasattr(value, "item") else None
