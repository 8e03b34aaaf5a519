"""Watches one forward pass, and tells the ledger what its operators and autograd do.

A dispatch mode sees each operator below autograd. Saved-tensor hooks see what backward will need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from gradwire import compat
from gradwire.compat import recording
from gradwire.errors import UsageError
from gradwire.memory import ledger, operators, shortcuts, steps
from gradwire.memory.ledger import Ledger, Policy, Value
from gradwire.memory.operators import Role, Rule
from gradwire.memory.replay import Effort, Kind, Replayer
from gradwire.memory.saved import Claimed, Kept, Watch, unpack
from gradwire.memory.scratch import scratch_of
from gradwire.memory.steps import Call, Operand, View
from gradwire.memory.trace import Trace

_T = TypeVar("_T")
_Recipe = tuple[Call, list[Value]]
#: By the operator's `id`, which is quicker than its hash. Holding the operator keeps that valid.
_RULES: dict[int, tuple[Rule, Callable[..., Any], Any]] = {}
_UNPACK_BITS, _MASK = Kind("dropout mask"), Kind("dropout")


class _Unreplayable(Exception):
    """An argument is no ordinary tensor."""


class Recorder(recording.Mode):
    """`most_saves` is how many saved tensors the policy's quotas were made for."""

    def __init__(
        self, policy: Policy, trace: Trace | None = None, most_saves: float = math.inf
    ) -> None:
        super().__init__()
        self.saves, self._most_saves = 0, most_saves
        self._ledger, self._trace = Ledger(policy, steps.copy), trace
        self._smallest = policy.smallest
        self._replayer = Replayer(steps.copy)
        #: Equal descriptions of tensors are shared, which spares the garbage collector.
        self._shared: dict[Any, Any] = {}

    def run(self, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with saved_tensors_hooks(self._pack, unpack), operators.same_formulas(), self:
                output = call(*args, **kwargs)
            with compat.unguarded():
                if self._trace is not None:
                    self._trace.end(output)
                self._ledger.seal(recording.is_in_use)
            return output
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise UsageError(
                "This model's forward uses torch.func.grad or a relative, which torch does not "
                "allow under mirroring. Use torch.autograd.grad there, or mirror other modules."
            ) from error
        finally:
            self._ledger.close()
            if self._trace is not None:
                self._trace.close()

    @compat.untraced
    def _pack(self, tensor: Tensor) -> Kept | Claimed:
        self.saves += 1
        if self.saves > self._most_saves:
            self._ledger.spent = self._ledger.quick = 0
        with compat.unguarded():
            if not recording.is_ordinary(tensor):
                return Kept(tensor, ordinary=False)
            storage = tensor.untyped_storage()
            if self._trace is not None:
                self._trace.save(storage)
            if storage.nbytes() < self._smallest:
                return Kept(tensor)
            value = self._read(tensor, storage)
            # A source is never dropped. But a trace would take an alias of it for the model's.
            if value.step is None and (self._trace is None or recording.is_weight(tensor)):
                return Kept(tensor, self._ledger.save(storage))
            watch = value.witness
            if not isinstance(watch, Watch) or watch.tensor() is not tensor:
                watch = Watch(tensor)
                value.witness = value.witness or watch
            claim, view = self._ledger.save(storage), self._share(View.of(tensor, storage))
            return Claimed(claim, view, watch, self._replayer, self._ledger.order)

    @compat.untraced
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (known := _RULES.get(id(func))) is None:
            known = _RULES[id(func)] = operators.rule_for(func), recording.runner(func), func
        rule, run, _ = known
        if types and any(map(_has_own_dispatch, types)) and recording.schema(func) is not None:
            # The subclass goes first, so that this mode sees what it does to ordinary tensors.
            return NotImplemented
        if rule.role is Role.VIEW:
            return run(*args, **kwargs)
        with compat.unguarded():
            if not rule.is_simple or self._trace is not None:
                return self._operate(rule, run, args, kwargs)
            # Most operators of a recurrent model end here.
            result = run(*args, **kwargs)
            results = result if type(result) is tuple else (result,)
            if self._is_large(results[0]) and torch.is_grad_enabled():
                self._note(rule, run, args, kwargs, results)
            return result

    def _operate(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Gradients are off inside a custom Function, whose kernels may write unseen.
        role = rule.role if torch.is_grad_enabled() else Role.UNKNOWN
        in_place = rule.overwrites and role is not Role.UNKNOWN and self._is_large(args[0])
        recipe = None
        if rule.name == "_safe_softmax" and self._is_large(args[0]) and args[0].is_cpu:
            func = shortcuts.safe_softmax
        # A source that is overwritten would need a copy, which saves nothing.
        if in_place and role is not Role.MASK and self._has_recipe(args[0]):
            recipe = self._recipe(rule.kind, func, args, kwargs, args[0])
        written = []
        if rule.writes != ():
            for tensor in operators.written(rule, args, kwargs):
                written += recording.storages_in(tensor)
            for storage in written:
                self._ledger.write(storage, deriving=recipe is not None)

        if rule.role is Role.UNKNOWN:
            with recording.as_outside_a_mode(autocast=rule.autocast_inside):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)

        results = result if isinstance(result, tuple | list) else (result,)
        if self._trace is not None:
            scratch = scratch_of(rule, func, args, result)
            self._trace.operate(rule.name, [*args, *kwargs.values()], written, results, scratch)
        if in_place:
            # Autograd advances the counter once this returns.
            self._ledger.value(written[0]).version = compat.version(args[0]) + 1
            self._derive(recipe, results)
        if role is Role.MASK:
            self._keep_bits(result)
        elif role is Role.DROPOUT:
            self._note_dropout(args, *result)
        elif role is not Role.UNKNOWN and not rule.overwrites and self._is_large(results[0]):
            self._note(rule, func, args, kwargs, results)
        return result

    def _note(
        self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any], results: Sequence[Any]
    ) -> None:
        kind = operators.kind_of(rule, args, first := results[0])
        if self._trace is not None:
            self._trace.flops += kind.flops
        if not self._ledger.allows(kind):
            return
        if rule.name == "_to_copy" and first.device != args[0].device:
            # A transfer is slow, and may be asynchronous.
            return
        if kind.effort is Effort.RECURRENT:
            # Only the workspace is worth a replay.
            results = [None] * (len(results) - 1) + [results[-1]]
        elif rule.role is Role.BATCH_NORM and args[5]:
            if shortcuts.can_normalize(*args[:5]):
                func, args, results = shortcuts.normalized, (*args[:3], *results[1:3]), (first,)
            else:
                # A replay updates stand-ins. Leaving them out could change the kernel's precision.
                args = (*args[:3], *map(_stand_in, args[3:5]), *args[5:])
        if (recipe := self._recipe(kind, func, args, kwargs, first)) is not None:
            # An operator may return an argument as it is.
            stored = [each.untyped_storage() for each in results if each is not None]
            if not any(value.storage() is each for value in recipe[1] for each in stored):
                self._derive(recipe, results)

    def _keep_bits(self, mask: Tensor) -> None:
        if not self._is_large(mask) or not self._ledger.allows(_UNPACK_BITS):
            return
        if (flat := shortcuts.whole(mask)) is not None:
            bits = shortcuts.to_bits(flat)
            if self._trace is not None:
                self._trace.pack_bits(bits)
            recipe = self._recipe(_UNPACK_BITS, shortcuts.from_bits, (bits, mask.dtype), {}, mask)
            self._derive(recipe, [mask])

    def _note_dropout(self, args: Any, result: Tensor, mask: Tensor) -> None:
        source, share, training = args
        if training is False or not 0 < share < 1 or not self._is_large(result):
            return
        self._keep_bits(mask)
        alike = source.stride() == mask.stride() == result.stride()
        if alike and shortcuts.masking_is_exact(source.device, source.dtype, share):
            recipe = self._recipe(_MASK, shortcuts.masked, (source, mask, share), {}, result)
            self._derive(recipe, [result])

    def _derive(self, recipe: _Recipe | None, results: Sequence[Any]) -> None:
        if recipe is None:
            return
        call, inputs = recipe
        outputs = [None if each is None else each.untyped_storage() for each in results]
        if self._trace is not None:
            given = [value.storage() for value in inputs]
            if call.kind.overwrites:
                given[0] = outputs[0]
            self._trace.derive(call.kind, given, outputs)
        self._ledger.derive(call, inputs, outputs)

    def _recipe(
        self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> _Recipe | None:
        """The call with its tensors taken out, and their values."""
        inputs: list[Value] = []
        minor = result.untyped_storage().nbytes() // ledger.MINOR
        try:
            given = self._operand(args, inputs, minor)
            named = kwargs and {key: self._operand(v, inputs, minor) for key, v in kwargs.items()}
        except _Unreplayable:
            return None
        return Call(kind, func, given, named), inputs

    def _operand(self, argument: Any, inputs: list[Value], minor: int) -> Any:
        if not isinstance(argument, Tensor):
            if isinstance(argument, list | tuple) and type(argument) is not Operand:
                return tuple([self._operand(each, inputs, minor) for each in argument])
            return argument
        if not recording.is_ordinary(argument) or argument.is_complex():
            raise _Unreplayable
        storage = argument.untyped_storage()
        if (value := self._read(argument, storage)) not in inputs:
            inputs.append(value)
        # Only what may be held needs watching.
        if value.witness is None and (value.step is None or value.nbytes <= minor):
            value.witness = Watch(argument)
        view = View.of(argument, storage)
        operand = Operand(inputs.index(value), view, argument.device, argument.requires_grad)
        return self._share(operand)

    def _read(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        """The value in `storage`. One that may have been written unseen starts anew."""
        value = self._ledger.value(storage)
        if value.witness is not None:
            suspect = value.witness.changed()
        else:
            suspect = value.step is not None and compat.version(tensor) != value.version
        # torch fixes the size of a storage that it has shown to NumPy.
        if suspect or (value.step is not None and not storage.resizable()):
            self._ledger.write(storage)
            value = self._ledger.value(storage)
        return value

    def _has_recipe(self, tensor: Tensor) -> bool:
        return self._ledger.value(tensor.untyped_storage()).step is not None

    def _share(self, description: _T) -> _T:
        shared: _T = self._shared.setdefault(description, description)
        return shared

    def _is_large(self, tensor: Any) -> bool:
        return (
            isinstance(tensor, Tensor)
            and recording.is_ordinary(tensor)
            and tensor.untyped_storage().nbytes() >= self._smallest
            and tensor.numel() > 0
            and not tensor.is_complex()
        )


def _has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _stand_in(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    return Operand(None, View.of(tensor, tensor.untyped_storage()), tensor.device)
