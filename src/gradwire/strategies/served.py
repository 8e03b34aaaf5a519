"""`kvstore="dist_async"`: the weights live in a store, where each rank's gradient is an update.

`step()` pushes this rank's gradients with its optimizer's settings, and pulls the weights as they
then are. It waits for the network, and for no other rank.
"""

import json
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, heap, signals, updater
from gradwire.comm import collectives
from gradwire.comm.codecs import CODECS
from gradwire.engine import replicas
from gradwire.engine.table import named_parameters, parameters_of
from gradwire.errors import UsageError
from gradwire.health import checksums
from gradwire.kvstore import arguments
from gradwire.kvstore.arguments import Key
from gradwire.kvstore.client import Client
from gradwire.kvstore.endpoint import Endpoint
from gradwire.kvstore.update_rules import UpdateRule
from gradwire.strategies.alone import Alone
from gradwire.strategies.base import Closure, Options, SpreadState, Stats, evaluate
from gradwire.updater import Part, State

OPTION = 'kvstore="dist_async"'
# A key that every step pushes, whichever parameters have gradients.
_CLOCK = -1


class _UsersOptimizer(UpdateRule):
    """The user's optimizer, with the settings that come with each push."""

    name = "optimizer"

    def __init__(self, optimizer: Optimizer) -> None:
        self._inner = optimizer

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        if key != _CLOCK:
            part = Part(stored.detach(), pushed.to_dense(), state)
            updater.Updater.frozen(self._inner, [extra]).apply([part])


class Served(Alone):
    """Gradients, clipping and checks are each rank's own. Making one is a collective call.

    A parameter's key is its place in the optimizer.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        named = named_parameters(model, optimizer)
        super().__init__(model, optimizer, group.rank())
        self._staleness = options.max_staleness
        self._codec = CODECS[options.compression] if options.compression else None
        self._names: dict[int, str] = {}
        self._keys: dict[int, int] = {}
        self._state = SpreadState(optimizer)
        #: Each weight's checksum after the last pull, and whether the script may change it now.
        self._pulled: dict[int, int] = {}
        self._loading = True
        heap.keep_warm()
        with compat.plain_modes():
            self._endpoint = endpoint = Endpoint(group, options.timeout, self, asynchronous=True)
            self.link, self._client = endpoint.link, Client(endpoint)
            settings = {
                "max_staleness": self._staleness,
                "The optimizer's class": type(optimizer).__name__,
            }
            replicas.check(self.link, named, settings)
            replicas.start_from_first(self.link, named, model)
            endpoint.set_rule(_UsersOptimizer(optimizer))
            endpoint.init({_CLOCK: torch.zeros(1, device="cpu")})
        self.add_parameters()
        self.load()
        self._hook = optimizer.register_load_state_dict_post_hook(
            partial(_after_load, weakref.ref(self))
        )
        self._monitor.count_bytes_of(self.link.data)
        self.link.waited = 0.0
        self._start_clock(0.0)

    def add_parameters(self) -> None:
        """Take in any that are new to the optimizer. Then it is a collective call."""
        if new := {id(param): param for param in self._params() if id(param) not in self._keys}:
            self._names = {id(p): name for name, p in named_parameters(self.model, self.optimizer)}
            self._keys |= {name: len(self._keys) + place for place, name in enumerate(new)}
            with compat.plain_modes():
                self._endpoint.init({self._keys[name]: param for name, param in new.items()})
                self._pull(list(new.values()))
                self._endpoint.barrier("add_param_group")

    def load(self) -> None:
        """Move the state that the optimizer holds to the store. This is a collective call."""
        states = {self._keys[id(p)]: dict(self.optimizer.state.get(p, {})) for p in self._params()}
        with compat.plain_modes():
            self._endpoint.load_states(
                {
                    k: {n: v.to_dense() if isinstance(v, Tensor) else v for n, v in s.items()}
                    for k, s in states.items()
                },
            )
            self._endpoint.barrier("load_state_dict")
        self.optimizer.state.clear()
        self._loading, self._state.whole = True, None

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        loss = evaluate(closure, kwargs)
        updater.require_elementwise(self.optimizer, OPTION)
        self.add_parameters()
        with signals.Hold():
            self._push_and_pull()
            self._state.whole = None
            self._count_step(self.link.waited)
        return loss

    def _push_and_pull(self) -> None:
        client, specs = self._client, self._endpoint.specs
        with compat.plain_modes():
            self._heed_changes()
            self._loading = False
            pulls, bounded = [], self._staleness is not None
            for group in self.optimizer.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                keys = [self._keys[id(param)] for param in params]
                grads = arguments.batch(
                    specs, keys, [p.grad.to_dense() for p in params], "gradient"
                )
                outs = None if bounded else arguments.batch(specs, keys, params, "parameter")
                settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
                extra = json.loads(json.dumps(settings, default=_plain))
                pulls.append(
                    client.exchange(grads, outs, waits=True, codec=self._codec, extra=extra)
                )
            if self._staleness is not None:
                # The clock follows the gradients, so whoever sees it has them too.
                self._endpoint.wait_until_applied()
                client.exchange(
                    arguments.batch(specs, _CLOCK, torch.zeros(1, device="cpu"), ""), None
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
        compat.mark_stepped(self.optimizer)

    def synchronize(self) -> None:
        """Pull the weights as they are now."""
        with compat.plain_modes():
            self._heed_changes()
            self._pull(self._params())

    def equalize(self) -> None:
        self.consolidate()

    def consolidate(self) -> None:
        """It also gives all ranks the store's weights and rank 0's buffers."""
        endpoint, call = self._endpoint, "consolidate_state_dict"
        with compat.plain_modes():
            self._heed_changes()
            endpoint.barrier(call)
            self._pull(self._params())
            collectives.broadcast(self.link, list(self.model.buffers()), f"called {call}()")
            states = endpoint.fetch_states()
            endpoint.barrier(call)
        keys = {param: self._keys[id(param)] for param in self._params()}
        self._state.whole = {param: states[key] for param, key in keys.items() if key in states}

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def stats(self) -> Stats:
        bound = "no bound" if self._staleness is None else f"at most {self._staleness} steps"
        route = self._codec.name if self._codec else "dense"
        return replace(
            super().stats(),
            wait_seconds=self.link.waited,
            bytes_sent=self.link.data.bytes_sent,
            routes={self._names[key]: route for key in self._keys},
            plan=f"asynchronous: each push is an update at the store; lead: {bound}",
            reason=f"{OPTION}, so step() waits for its own push and pull alone.",
        )

    def close(self) -> None:
        super().close()
        self._hook.remove()
        self._endpoint.close()

    def _params(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def _pull(self, params: list[Tensor]) -> None:
        outs = arguments.batch(
            self._endpoint.specs, [self._keys[id(p)] for p in params], params, "parameter"
        )
        if params and (pull := self._client.exchange(None, outs)):
            pull.wait()
        self._note(params)

    def _note(self, params: list[Tensor]) -> None:
        self._pulled |= zip(map(id, params), checksums.of_each(params), strict=True)

    def _heed_changes(self) -> None:
        """The next pull would silently undo what the script has done to a weight."""
        now = zip(self._params(), checksums.of_each(self._params()), strict=True)
        changed = [param for param, checksum in now if checksum != self._pulled[id(param)]]
        if changed and not self._loading:
            raise UsageError(
                f"Parameter {self._names[id(changed[0])]} was changed outside step(), but with "
                f"{OPTION} the store owns the weights.\nLoad weights before the first step, or "
                "together with optimizer.load_state_dict(). Constrain them by a parametrization."
            )
        if changed:
            self._endpoint.overwrite({self._keys[id(param)]: param for param in changed})
            self._note(changed)


def _after_load(served: "weakref.ref[Served]", _: Optimizer) -> None:
    if (alive := served()) is not None:
        alive.load()


def _plain(value: Any) -> Any:
    """A setting may be a tensor. What else JSON cannot hold is the script's own, and stays here."""
    return value.item() if hasattr(value, "item") else None
