"""Watches one forward pass, and tells the tracker what its operators and autograd do.

A dispatch mode sees each operator below autograd. Saved-tensor hooks see what backward will need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from gradwire import compat
from gradwire.compat import recording
from gradwire.errors import UsageError
from gradwire.memory import operators, shortcuts
from gradwire.memory.operators import OpGroup, OpRule
from gradwire.memory.replay import CallInfo, OpCost, Replayer
from gradwire.memory.saved import (
    DroppableTensor,
    KeptTensor,
    OpCall,
    Operand,
    TensorMeta,
    VersionCheck,
    aligned_copy,
    unpack,
)
from gradwire.memory.scratch import scratch_of
from gradwire.memory.trace import Trace
from gradwire.memory.tracker import MINOR, Policy, StorageTracker, Value

_T = TypeVar("_T")
_Recipe = tuple[OpCall, list[Value]]
#: By the operator's `id`, which is quicker than its hash. Holding the operator keeps that valid.
_RULES: dict[int, tuple[OpRule, Callable[..., Any], Any]] = {}
_UNPACK_BITS, _MASK = CallInfo("dropout mask"), CallInfo("dropout")


class _Unreplayable(Exception):
    """An argument is a tensor that a storage and a `TensorMeta` cannot describe."""


class Recorder(recording.RecordingMode):
    """The dispatch mode and the saved-tensor hooks of one forward pass.

    The policy's quotas were made for a pass with at most `most_nodes` autograd nodes. They no
    longer apply once a pass has made more.
    """

    def __init__(
        self, policy: Policy, trace: Trace | None = None, most_nodes: float = math.inf
    ) -> None:
        super().__init__()
        self._last_node = recording.nodes_made() + most_nodes
        self._tracker, self._trace = StorageTracker(policy, aligned_copy), trace
        self._smallest = policy.smallest
        self._replayer = Replayer(aligned_copy)
        #: Equal descriptions of tensors are shared, so that Python collects garbage less often.
        self._shared: dict[Any, Any] = {}

    def run(self, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with saved_tensors_hooks(self.pack, unpack), operators.hiding_composites(), self:
                output = call(*args, **kwargs)
            with compat.unguarded():
                if self._trace is not None:
                    self._trace.end(output)
                self._tracker.finish(recording.is_in_use)
            return output
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise UsageError(
                "This model's forward uses torch.func.grad or a relative, which torch does not "
                "allow under mirroring. Use torch.autograd.grad there, or mirror other modules."
            ) from error
        finally:
            self._tracker.close()
            if self._trace is not None:
                self._trace.close()

    def can_skip(self, args: Sequence[Any]) -> bool:
        """Whether a call of a recurrent cell saves only parameters and tensors too small to drop.

        Such a cell is up to twenty operators, which take longer to record than to run.
        """
        # A trace needs every operator, and autocast makes large copies of the weights.
        if self._trace is not None or recording.any_autocast():
            return False
        for tensor in operators.tensors_in(args):
            is_parameter = isinstance(tensor, Parameter) and recording.is_ordinary(tensor)
            if not is_parameter and self._small_storage(tensor) is None:
                return False
        source, _, weight = args[:3]
        gate_bytes = source.shape[:-1].numel() * weight.shape[:1].numel() * source.itemsize
        return bool(gate_bytes < self._smallest)

    @compat.untraced
    def pack(self, tensor: Tensor) -> KeptTensor | DroppableTensor:
        with compat.unguarded():
            if not recording.is_ordinary(tensor):
                return KeptTensor(tensor, ordinary=False)
            storage = tensor.untyped_storage()
            if self._trace is not None:
                self._trace.save(tensor, storage)
            if storage.nbytes() < self._smallest:
                return KeptTensor(tensor)
            if recording.nodes_made() > self._last_node:
                self._tracker.quota_used = self._tracker.quick_used = 0
            value = self._read(tensor, storage)
            # A source is never dropped. In a traced pass only weights are kept as tensors, as the
            # trace would otherwise conclude that the model's own code still uses the storage.
            if value.call is None and (self._trace is None or recording.is_weight(tensor)):
                return KeptTensor(tensor, self._tracker.save(storage))
            check = value.check
            if not isinstance(check, VersionCheck) or check.tensor() is not tensor:
                check = VersionCheck(tensor)
                value.check = value.check or check
            saved, meta = self._tracker.save(storage), self._share(TensorMeta.of(tensor, storage))
            return DroppableTensor(saved, meta, check, self._replayer, self._tracker.order)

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
        if rule.group is OpGroup.VIEW:
            return run(*args, **kwargs)
        with compat.unguarded():
            if not rule.is_simple or self._trace is not None:
                return self._operate(rule, run, args, kwargs)
            # The rest is a quick form of `_operate`, for the many small operators of a loop.
            if rule.in_place:
                if (storage := self._small_storage(args[0])) is None:
                    return self._operate(rule, run, args, kwargs)
                self._tracker.write(storage)
                return run(*args, **kwargs)
            result = run(*args, **kwargs)
            if type(result) is Tensor and result.numel() * result.itemsize < self._smallest:
                return result
            results = result if type(result) is tuple else (result,)
            if self._is_large(results[0]) and torch.is_grad_enabled():
                self._note(rule, run, args, kwargs, results)
            return result

    def _operate(self, rule: OpRule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Gradients are off inside a custom Function, whose kernels may write unseen.
        group = rule.group if torch.is_grad_enabled() else OpGroup.UNKNOWN
        in_place = rule.in_place and group is not OpGroup.UNKNOWN and self._is_large(args[0])
        recipe = None
        if rule.name == "_safe_softmax" and self._is_large(args[0]) and args[0].is_cpu:
            func = shortcuts.safe_softmax
        # A source that is overwritten would need a copy, which saves nothing.
        if in_place and group is not OpGroup.MASK and self._has_recipe(args[0]):
            recipe = self._recipe(rule.info, func, args, kwargs, args[0])
        written = []
        if rule.writes != ():
            for tensor in operators.written(rule, args, kwargs):
                written += recording.storages_in(tensor)
            for storage in written:
                self._tracker.write(storage, deriving=recipe is not None)

        if rule.group is OpGroup.UNKNOWN:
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
            self._tracker.value(written[0]).version = compat.version(args[0]) + 1
            self._derive(recipe, results)
        if group is OpGroup.MASK:
            self._keep_bits(result)
        elif group is OpGroup.DROPOUT:
            self._note_dropout(args, *result)
        elif group is not OpGroup.UNKNOWN and not rule.in_place and self._is_large(results[0]):
            self._note(rule, func, args, kwargs, results)
        return result

    def _note(
        self, rule: OpRule, func: Any, args: Any, kwargs: dict[str, Any], results: Sequence[Any]
    ) -> None:
        info = operators.info_of(rule, args, first := results[0])
        if self._trace is not None:
            self._trace.flops += info.flops
        if not self._tracker.allows(info):
            return
        if rule.name == "_to_copy" and first.device != args[0].device:
            # A transfer is slow, and may be asynchronous.
            return
        if info.cost is OpCost.RECURRENT:
            # Only the workspace is worth a replay.
            results = [None] * (len(results) - 1) + [results[-1]]
        elif rule.group is OpGroup.BATCH_NORM and args[5]:
            if shortcuts.can_normalize(*args[:5]):
                func, args, results = shortcuts.normalized, (*args[:3], *results[1:3]), (first,)
            else:
                # A replay updates dummy statistics. With none, the kernel's precision may differ.
                args = (*args[:3], *map(_dummy, args[3:5]), *args[5:])
        if (recipe := self._recipe(info, func, args, kwargs, first)) is not None:
            # An operator may return an argument as it is.
            stored = [each.untyped_storage() for each in results if each is not None]
            if not any(value.storage() is each for value in recipe[1] for each in stored):
                self._derive(recipe, results)

    def _keep_bits(self, mask: Tensor) -> None:
        if not self._is_large(mask) or not self._tracker.allows(_UNPACK_BITS):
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
            if call.info.in_place:
                given[0] = outputs[0]
            self._trace.derive(call.info, given, outputs)
        self._tracker.derive(call, inputs, outputs)

    def _recipe(
        self, info: CallInfo, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> _Recipe | None:
        """The call in a form that can run again, and the values that it reads."""
        inputs: list[Value] = []
        minor = result.untyped_storage().nbytes() // MINOR
        try:
            given = self._operand(args, inputs, minor)
            named = kwargs and {key: self._operand(v, inputs, minor) for key, v in kwargs.items()}
        except _Unreplayable:
            return None
        return OpCall(info, func, given, named), inputs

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
        # Only an input that may be held needs a check for changes.
        if value.check is None and (value.call is None or value.nbytes <= minor):
            value.check = VersionCheck(argument)
        meta = TensorMeta.of(argument, storage)
        operand = Operand(inputs.index(value), meta, argument.device, argument.requires_grad)
        return self._share(operand)

    def _read(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        """The value in `storage`. If a write may have gone unseen, that is a new source."""
        value = self._tracker.value(storage)
        if value.check is not None:
            suspect = value.check.changed()
        else:
            suspect = value.call is not None and compat.version(tensor) != value.version
        # A storage that NumPy may write to is marked as not resizable.
        if suspect or (value.call is not None and not storage.resizable()):
            self._tracker.write(storage)
            value = self._tracker.value(storage)
        return value

    def _has_recipe(self, tensor: Tensor) -> bool:
        return self._tracker.value(tensor.untyped_storage()).call is not None

    def _share(self, description: _T) -> _T:
        shared: _T = self._shared.setdefault(description, description)
        return shared

    def _small_storage(self, tensor: Any) -> UntypedStorage | None:
        """The storage of `tensor`, if that is an ordinary one and too small for a recipe."""
        if not (isinstance(tensor, Tensor) and recording.is_ordinary(tensor)):
            return None
        storage = tensor.untyped_storage()
        return storage if storage.nbytes() < self._smallest else None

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


def _dummy(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    return Operand(None, TensorMeta.of(tensor, tensor.untyped_storage()), tensor.device)
