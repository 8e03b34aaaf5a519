"""What a rank keeps so that it can go back to the start of a step that a fault has cut short.

A commit is taken between two global batches. It copies all state but the weights and their
optimizer state, whose update may still be on its way then. The weights are copied once that update
has ended, which makes the commit the base. A rollback goes to the base.

An optimizer's state is never copied in advance. Instead, a tensor that has had its update keeps the
result. When the step has been made again, that result replaces the new one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire import compat, devices, signals
from gradwire.compat import recovery
from gradwire.elastic.backup import Backup
from gradwire.engine.snapshot import Snapshot, to_host
from gradwire.engine.table import named_parameters, parameters_of
from gradwire.errors import UsageError
from gradwire.strategies.elastic import Elastic


@dataclass(frozen=True)
class Commit:
    #: How many commits came before it, and how many of those were followed by an update.
    number: int
    updates: int
    state: Snapshot


class Journal:
    """`registered` has objects with `state_dict` and `load_state_dict`, and dicts."""

    def __init__(self, strategies: Sequence[Elastic], registered: Mapping[str, Any]) -> None:
        self.strategies, self._registered = strategies, registered
        #: The parameters of all models and optimizers. A tensor's index is its place here.
        self.named = list(
            {
                id(param): (name, param)
                for each in strategies
                for name, param in named_parameters(each.model, each.optimizer)
            }.values()
        )
        self.params = [param for _, param in self.named]
        self._device = devices.home(param.device for param in self.params)
        #: By index: the number of the strategy that trains it.
        self._owners = self._find_owners()
        models = dict.fromkeys(each.model for each in strategies)
        self._buffers = [table for model in models for table in compat.buffer_tables(model)]
        self.base = self._latest = Commit(0, 0, self._take_state())
        #: What the base's step has already made: by index, a weight with its optimizer state; and
        #: by strategy, the settings that its optimizer had after that step.
        self.results: dict[int, Snapshot] = {}
        self.settings: dict[int, Snapshot] = {}
        #: The base's weights, if `_copied`, and the strategies that have stepped since.
        self.backup = Backup()
        self._copied = False
        self._stepped: dict[int, Snapshot] = {}
        #: Whether a batch has been dealt since the latest commit.
        self._dealt = False
        #: No fault can cut short the step of a rank that is alone.
        self.alone = False

    def commit(self, *, deals: bool) -> bool:
        """The loader `deals` a batch next, or has ended a pass. Returns whether it committed.

        After a batch with no step, gradients may be accumulating, and no commit would hold those.
        """
        stepped = self.base is self._latest and bool(self._stepped)
        commits = stepped or not self._dealt
        if commits:
            latest, state = self._latest, self._take_state()
            self._latest = Commit(latest.number + 1, latest.updates + stepped, state)
        self._dealt = deals or not commits
        if commits and not deals:
            # Validation may swap the weights for others, and a fault may strike meanwhile.
            self._rebase(in_backward=False)
        return commits

    def before_pass(self) -> None:
        self._rebase(in_backward=True)

    def _rebase(self, *, in_backward: bool) -> None:
        """Make the latest commit the base, before anything can change a weight."""
        if self.base is not self._latest:
            for strategy in self.strategies:
                strategy.settle()
            self.base, self._copied, self._stepped = self._latest, False, {}
        if not (self._copied or self.alone):
            with signals.Hold(), compat.plain_modes():
                trained = {
                    at: self.params[at] for at in self._owners if self.params[at].requires_grad
                }
                self.backup.take(trained, in_backward=in_backward)
                self._copied = True

    def before_step(self, strategy: Elastic) -> None:
        self._rebase(in_backward=False)
        self.backup.finish()
        if self.strategies.index(strategy) in self._stepped:
            raise UsageError(
                "In an elastic job, an optimizer steps at most once for each global batch.\nCall "
                "step() after the loop over the batch's micro-batches, and not inside it."
            )

    def note_step(self, strategy: Elastic) -> None:
        settings = Snapshot.of(_settings(strategy), "The optimizer")
        self._stepped[self.strategies.index(strategy)] = settings

    def after_step(self, strategy: Elastic) -> None:
        """If this step was made before, put back what it made then."""
        if (number := self.strategies.index(strategy)) not in self.settings:
            return
        strategy.synchronize()
        with compat.plain_modes():
            for index in [each for each in self.results if self._owners[each] == number]:
                self.load_tensor(index, self.results.pop(index))
            self._stepped[number] = settings = self.settings.pop(number)
            _load_settings(strategy, settings.value(self._device))

    def roll_back(self) -> None:
        """Stop the strategies, and go to the base. No transfer can arrive any more."""
        with signals.Hold():
            self.backup.finish()
            weights = self.backup.copies
            dropped = {id(param) for each in self.strategies for param in each.stop()}
            if self.base is not self._latest and not dropped:
                self.base, self._copied, self._stepped = self._latest, False, {}
            with compat.plain_modes():
                for index, param in enumerate(self.params):
                    updated = self._owners.get(index) in self._stepped and id(param) not in dropped
                    if updated and index in weights and index not in self.results:
                        self.results[index] = self.tensor(index, to_host)
                    if self._copied and index in weights:
                        param.copy_(weights[index])
            self.load(self.base, self.results, self._stepped | self.settings)

    def load(
        self, base: Commit, results: dict[int, Snapshot], settings: dict[int, Snapshot]
    ) -> None:
        """Go on from `base`, whose weights are in place."""
        self.base = self._latest = base
        self.results, self.settings = results, settings if results else {}
        self._copied, self._dealt, self._stepped = False, False, {}
        state = base.state.value(self._device)
        for name, each in self._registered.items():
            if isinstance(each, dict):
                each.clear()
                each.update(state["registered"][name])
                continue
            each.load_state_dict(state["registered"][name])
            if isinstance(each, torch.amp.GradScaler):
                recovery.forget_unscaling(each)
        with compat.plain_modes():
            for strategy, saved in zip(self.strategies, state["settings"], strict=True):
                _load_settings(strategy, saved)
            for table, saved in zip(self._buffers, state["buffers"], strict=True):
                _overwrite(table, saved)
            for param, trainable in zip(self.params, state["trainable"], strict=True):
                param.grad, param.requires_grad = None, trainable

    def tensor(self, index: int, copy: Any) -> Snapshot:
        """A weight, which is the snapshot's first tensor, and its optimizer state."""
        param, owner = self.params[index], self._owners.get(index)
        state = None if owner is None else self.strategies[owner].optimizer.state.get(param)
        return Snapshot.of([param, state], "The optimizer's state", copy)

    def load_tensor(self, index: int, snapshot: Snapshot) -> None:
        param = self.params[index]
        weight, state = snapshot.value(param.device)
        param.copy_(weight)
        if index in self._owners:
            states = self.strategies[self._owners[index]].optimizer.state
            states.pop(param, None)
            states.update({} if state is None else {param: state})

    def _find_owners(self) -> dict[int, int]:
        indices, owners = {id(param): at for at, param in enumerate(self.params)}, dict[int, int]()
        for number, strategy in enumerate(self.strategies):
            for index in (indices[id(param)] for param in parameters_of(strategy.optimizer)):
                if owners.setdefault(index, number) != number:
                    raise UsageError(
                        f"Two optimizers train {self.named[index][0]}. An elastic job gives each "
                        "tensor one update a step.\nLeave it out of one of them."
                    )
        return owners

    def _take_state(self) -> Snapshot:
        registered = {
            name: each if isinstance(each, dict) else each.state_dict()
            for name, each in self._registered.items()
        }
        with compat.unguarded():
            trainable = [param.requires_grad for param in self.params]
        state = {
            "registered": registered,
            "settings": list(map(_settings, self.strategies)),
            "buffers": [dict(table.items()) for table in self._buffers],
            "trainable": trainable,
        }
        return Snapshot.of(state, "The state that job.run() was given")


def _settings(strategy: Elastic) -> list[dict[Any, Any]]:
    """Each group's settings, and then the state that is no parameter's. Neither is ever pending."""
    attributes = vars(strategy.optimizer)
    groups = [{k: v for k, v in g.items() if k != "params"} for g in attributes["param_groups"]]
    return [*groups, {k: v for k, v in attributes["state"].items() if not isinstance(k, Tensor)}]


def _load_settings(strategy: Elastic, settings: Sequence[Mapping[Any, Any]]) -> None:
    optimizer = strategy.optimizer
    for table, saved in zip((*optimizer.param_groups, optimizer.state), settings, strict=True):
        _overwrite(table, saved)


def _overwrite(table: Any, saved: Mapping[Any, Any]) -> None:
    """Tensors are filled in place where they can be, since other code may hold them."""
    for name, value in saved.items():
        own = table.get(name)
        tensors = isinstance(own, Tensor) and isinstance(value, Tensor)
        if tensors and (own.shape, own.dtype, own.layout) == (
            value.shape,
            value.dtype,
            torch.strided,
        ):
            own.data.copy_(value)
        else:
            table[name] = value
