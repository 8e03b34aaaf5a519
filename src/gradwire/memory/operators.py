"""What is known of each operator: whether it can be replayed, and which arguments it writes to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from gradwire.compat import recording
from gradwire.memory.replay import CallInfo, OpCost


class OpGroup(Enum):
    """How the recorder treats an operator."""

    VIEW = auto()
    POINTWISE = auto()
    #: Cheap, and the same bits each time.
    LIGHT = auto()
    #: Like `LIGHT`, but in training it also updates running statistics.
    BATCH_NORM = auto()
    #: A matmul, a convolution, or a layer of them.
    PRODUCT = auto()
    #: Fills a tensor with random zeros and ones.
    MASK = auto()
    #: Returns its input under a random mask, and the mask.
    DROPOUT = auto()
    #: Never replayed.
    UNKNOWN = auto()


_NAMES = {
    OpGroup.LIGHT: """
        _to_copy clone cat stack embedding index_select gather repeat flip roll tril triu
        masked_fill masked_fill_ where constant_pad_nd reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface
        _softmax _safe_softmax _log_softmax gelu gelu_ glu silu silu_ mish mish_ elu elu_ celu celu_
        leaky_relu leaky_relu_ hardtanh hardtanh_ hardswish hardswish_ hardsigmoid hardsigmoid_
        softplus threshold threshold_ _prelu_kernel log_sigmoid_forward
        avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_trilinear3d pixel_shuffle pixel_unshuffle channel_shuffle
        """,
    OpGroup.BATCH_NORM: "native_batch_norm cudnn_batch_norm miopen_batch_norm",
    OpGroup.PRODUCT: "mm addmm bmm baddbmm convolution mkldnn_rnn_layer",
    OpGroup.MASK: "bernoulli bernoulli_",
    OpGroup.DROPOUT: "native_dropout",
}
_GROUPS = {name: group for group, names in _NAMES.items() for name in names.split()}
#: Their kernels call operators that autocast changes.
_AUTOCAST_INSIDE = frozenset(("_trilinear", "affine_grid_generator", "linalg_matrix_exp"))
#: A product is quick if it sums at most this many terms and its result is larger than its inputs.
#: It costs about as much as a tanh. Attention's scores and a first convolution are examples.
_QUICK = 64
#: A batched product is narrow if it sums at most this many terms, and reads at most this many
#: elements for each element of its result.
_NARROW, _MOST_READ = 128, 8


@dataclass(frozen=True)
class OpRule:
    """What holds for every call of one operator."""

    name: str
    group: OpGroup
    #: The position and name of each argument that may be written to. None stands for all.
    writes: tuple[tuple[int, str], ...] | None = ()
    in_place: bool = False
    autocast_inside: bool = False

    @cached_property
    def is_simple(self) -> bool:
        """Whether it can be replayed, runs as it is, and writes at most to its first argument."""
        replayable = self.group in (OpGroup.POINTWISE, OpGroup.LIGHT, OpGroup.PRODUCT)
        return replayable and self.name != "_safe_softmax"

    @cached_property
    def info(self) -> CallInfo:
        """The same for all calls, except those of a product. See `info_of`."""
        norm = self.group is OpGroup.BATCH_NORM
        return CallInfo(self.name.strip("_"), OpCost.LIGHT, self.in_place, has_backends=norm)


def rule_for(operator: Any) -> OpRule:
    schema = recording.schema(operator)
    if schema is None:
        return OpRule(operator.name(), OpGroup.UNKNOWN, None)
    space, _, name = schema.name.partition("::")
    if space == "prim":
        # Questions about a tensor's layout or device.
        return OpRule(name, OpGroup.VIEW)
    if space != "aten":
        # Some, such as collectives, write to their arguments and do not declare it.
        casts = any(recording.has_autocast_rule(operator, device) for device in ("cpu", "cuda"))
        return OpRule(name, OpGroup.UNKNOWN, None, autocast_inside=not casts)
    writes = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        # Batch norms write to these and do not declare it.
        or argument.name in ("running_mean", "running_var")
    )
    if not writes and (operator.is_view or name == "_unsafe_view"):
        return OpRule(name, OpGroup.VIEW)
    group = _GROUPS.get(name, OpGroup.UNKNOWN)
    if torch.Tag.pointwise in operator.tags and group is OpGroup.UNKNOWN:
        random = torch.Tag.nondeterministic_seeded in operator.tags
        group = OpGroup.UNKNOWN if random else OpGroup.POINTWISE
    in_place = writes == ((0, "self"),)
    if writes and not in_place and (group is not OpGroup.BATCH_NORM or schema.overload_name):
        group = OpGroup.UNKNOWN
    return OpRule(name, group, writes, in_place, name in _AUTOCAST_INSIDE)


def _broadcasts_a_constant(one: Tensor, other: Tensor) -> bool:
    if one.dim() != 3 or other.dim() != 3 or len(one) == len(other):
        return False
    return not (one if len(one) == 1 else other).requires_grad


def _smooths_with_weights(*args: Any) -> bool:
    return len(args) > 5 and args[2] is not None and args[5] > 0


def _needs_no_vectors(matrix: Tensor, *_: Any, **__: Any) -> bool:
    return not (matrix.requires_grad and torch.is_grad_enabled())


@cache
def _unwatched() -> Callable[[], Any]:
    aten = torch.ops.aten
    spectra = (aten.linalg_svdvals, aten.linalg_eigvals, aten.linalg_eigvalsh)
    other_formulas: dict[Any, Callable[..., bool]] = {
        aten.matmul.default: _broadcasts_a_constant,
        aten.cross_entropy_loss.default: _smooths_with_weights,
        **{each.default: _needs_no_vectors for each in spectra},
    }
    cells = (aten.gru_cell, aten.lstm_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell)
    return recording.unwatched(other_formulas, [each.default for each in cells])


def hiding_composites() -> Any:
    """A context in which the recorder does not see some calls, none of which writes to an argument.

    These are the calls that torch computes by another formula under a dispatch mode, and the
    recurrent cells that `Recorder.can_skip` picks.
    """
    return _unwatched()()


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def written(rule: OpRule, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if rule.writes is None:
        return tensors_in([*args, *kwargs.values()])
    if rule.group is OpGroup.BATCH_NORM and not args[5]:
        return []
    return tensors_in(
        [args[at] if at < len(args) else kwargs.get(name) for at, name in rule.writes]
    )


def info_of(rule: OpRule, args: Sequence[Any], result: Tensor) -> CallInfo:
    if rule.group is not OpGroup.PRODUCT:
        return rule.info
    name, made = rule.name, result.numel()
    one, other = args[1:3] if "add" in name else args[:2]
    reads = one.numel() + other.numel()
    if name == "mkldnn_rnn_layer":
        length, cost = (other.numel() + args[2].numel()) // result.shape[-1], OpCost.RECURRENT
    else:
        if name == "convolution":
            length = other.numel() // other.shape[1 if args[6] else 0]
        else:
            length = one.shape[-1]
        if length <= _QUICK and reads <= made:
            cost = OpCost.QUICK
        elif name.endswith("bmm") and length <= _NARROW and reads <= _MOST_READ * made:
            cost = OpCost.NARROW
        else:
            cost = OpCost.HEAVY
    return CallInfo(name, cost, flops=2 * length * made, has_backends=True)
