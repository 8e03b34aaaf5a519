"""The operators that torch's clipping, GradScaler and `zero_grad` call on gradients."""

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
