"""The operators that torch's clipping, GradScaler and `zero_grad` call on gradients."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

NORMS = torch._foreach_norm
NORM = (torch.linalg.vector_norm, torch.norm, Tensor.norm)
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_
ZEROING = (Tensor.zero_, torch._foreach_zero_)
MULTIPLYING = (Tensor.mul_, torch._foreach_mul_)
DIVIDING = (Tensor.div_, torch._foreach_div_)
CLAMPING = (Tensor.clamp_, torch._foreach_clamp_min_, torch._foreach_clamp_max_)
CHANGES = (*MULTIPLYING, *DIVIDING, *CLAMPING)

# The same in the dispatcher, by the names that `name_of` gives.
ATEN_NORMS = ("linalg_vector_norm", "norm", "_foreach_norm")
ATEN_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
ATEN_ZEROING = ("zero_", "_foreach_zero_")
ATEN_MULTIPLYING = ("mul_", "_foreach_mul_")
ATEN_DIVIDING = ("div_", "_foreach_div_")
#: Others that change each element on its own.
ATEN_ELEMENTWISE = (
    *("clamp_", "clamp_min_", "clamp_max_", "_foreach_clamp_min_", "_foreach_clamp_max_"),
    *("nan_to_num_", "masked_fill_"),
)
#: These take the form of a tensor, and never its values.
ATEN_FORM_ONLY = frozenset(
    {
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
        *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    }
)
ATEN_SAME_KIND = "_has_compatible_shallow_copy_type"


def name_of(operator: Any) -> str:
    """Such as "mul_". Operators outside ATen keep their namespace, as in "c10d::send"."""
    return str(operator._schema.name).removeprefix("aten::")


@cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that an operator writes to."""
    arguments = enumerate(operator._schema.arguments)
    return [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]
