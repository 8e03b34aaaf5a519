"""In-place changes, custom kernels and other unusual code keep the outcome of plain training."""

import ctypes

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire.memory.tracker import Policy
from oracle import Custom, affine, scripted
from test_mirror import POLICIES, WAYS, Forced, between, check, data, loss_of, once


def changed_source(self, h):
    made = self.last(h * 2 + h)
    return h.mul_(3) + made


def changed_through_a_view(self, h):
    made = h * 2
    made[:, :4] = 1
    made[1:].add_(h[:-1])
    return made.sin() * self.last(made)


def changed_through_data(self, h):
    made = F.gelu(h)
    result = self.last(made)
    made.data.clamp_(max=0.1)
    h.data.neg_()
    return result


def changed_through_numpy(self, h):
    made = h.float().sin()
    made.detach().numpy()[0] = 5
    return made


def changed_by_out_and_foreach(self, h):
    one, other = h.sin(), h.cos() * 2
    with torch.no_grad():
        torch.add(h, 1, out=one)
        torch._foreach_mul_([other], 2)
    return one * other


def changed_buffer(self, h):
    made = self.last(h.sin() + self.table)
    self.table.add_(h.detach())
    return made


def changed_statistics(self, h):
    made = self.last(h.sin() + self.norm.running_mean)
    return made + self.norm(h)


class Unseen(torch.autograd.Function):
    """Writes by address, as a custom kernel does."""

    @staticmethod
    def forward(ctx, x, in_place):
        result = x if in_place else x.clone()
        ctypes.memset(result.data_ptr(), 0, 32)
        if in_place:
            ctx.mark_dirty(x)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def changed_by_a_kernel(self, h):
    return Unseen.apply(h.sin(), True) * Unseen.apply(h.cos(), False)


@torch.library.custom_op("gradwire_test::undeclared", mutates_args=())
def undeclared(x: torch.Tensor) -> torch.Tensor:
    x.mul_(2)
    return x @ x.T


def changed_by_an_unknown_operator(self, h):
    made = h.sin()
    return made * undeclared(made.detach()).sum()


def control_flow(self, h):
    while h.abs().max() < 40:
        h = h * 3 + F.dropout(h.sin()) if h.sum() > 0 else 4 * h.tanh() - 2 * h
    return h


def gradient_in_forward(self, h):
    energy = self.last(F.gelu(self.last(h.sin()))).square().sum()
    return h * torch.autograd.grad(energy, h, create_graph=True)[0]


def checkpointed(self, h):
    def block(x):
        return F.dropout(F.gelu(self.last(x.sin())))

    return checkpoint(block, checkpoint(block, h.cos(), use_reentrant=True), use_reentrant=False)


def complex_and_sparse(self, h):
    square = torch.complex(h.sin()[:4, :4], h[:4, 4:8])
    inverse = torch.linalg.pinv(square).conj() @ square.mH
    return h.sin() * inverse.imag.sum() + torch.sparse.mm(torch.eye(6).to_sparse(), h.cos())


def changed_through_a_sparse_tensor(self, h):
    made = h.sin()
    places = torch.arange(made.numel())[None]
    torch.sparse_coo_tensor(places, made.detach().view(-1), check_invariants=True).neg_()
    return made


def autocast_inside_kernels(self, h):
    grid = F.affine_grid(h[:, :6].reshape(6, 2, 3), (6, 1, 2, 4), align_corners=False)
    return F.bilinear(h.float(), h.float(), self.cube) + grid.flatten(1)


def other_formulas_under_a_mode(self, h):
    square, wide = self.cube.detach()[0], h.repeat(1, 44)[:, None].sin()
    spectrum = torch.linalg.svdvals(square) + torch.linalg.eigvalsh(square)
    product = wide @ self.cube.detach().repeat(1, 1, 3).view(1, -1, 16)[:, :704].repeat(1, 1, 6)
    target, weight = torch.randint(16, (600,)), square[0].abs()
    loss = F.cross_entropy(h.repeat(100, 1), target, weight, ignore_index=3, label_smoothing=0.1)
    return h.sin() * spectrum * loss + product[:, 0, :16]


def other_settings(self, h):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        wide = F.conv1d(h[:, :, None].expand(-1, -1, 90).sin(), self.cube)
    return wide.sin().mean(2)


def no_gradients_for_a_while(self, h):
    with torch.no_grad():
        frozen = self.last(h).sin()
    with torch.inference_mode():
        shift = h.cos()
    return F.gelu(h * frozen + shift)


def with_torchscript(self, h):
    # An optimized script rounds differently from its own first calls.
    with torch.jit.optimized_execution(False):
        return F.gelu(_scripted_affine(h.sin(), self.last.weight))


def jagged(self, h):
    rows = torch.nested.nested_tensor_from_jagged(h.sin(), torch.tensor([0, 2, 6]))
    return F.gelu(F.gelu(rows).values())


def vectorized(self, h):
    return torch.vmap(lambda row: F.gelu(self.last(row.sin())))(h)


_scripted_affine = scripted(affine)
ODDITIES = [value for name, value in list(vars().items()) if name.startswith("changed_")]
ODDITIES += [control_flow, gradient_in_forward, checkpointed, complex_and_sparse, other_settings]
ODDITIES += [other_formulas_under_a_mode, jagged]
ODDITIES += [autocast_inside_kernels, no_gradients_for_a_while, with_torchscript, vectorized]


@pytest.mark.parametrize("function", ODDITIES)
def test_unusual_code(function):
    model = between(function, norm=nn.BatchNorm1d(16))
    model.register_buffer("table", torch.randn(6, 16))
    model.cube = nn.Parameter(torch.randn(16, 16, 16))
    assert check(model, data(6, 16))
    check(model, data(6, 16), ways=WAYS[1:], policies=POLICIES[1:2], raises=None)


def test_a_source_too_small_for_a_recipe_is_copied_before_it_changes():
    def function(self, h):
        shift = h.mean(0)
        made = self.last(h.sin() + shift)
        return made + shift.mul_(3)

    assert "add" in check(between(function), data(9, 16), policies=[Policy(smallest=128)])


def test_backward_under_vmap_and_inference_mode():
    def way(net, inputs):
        output = net(*inputs)
        rows = torch.vmap(lambda v: torch.autograd.grad(output, inputs, v, retain_graph=True))
        found, loss = rows(torch.randn(3, *output.shape)), output.sum()
        with torch.inference_mode():
            loss.backward()
        return found

    assert check(between(lambda _, h: F.gelu(h)), data(6, 16), ways=[way])


def test_changes_between_forward_and_backward_that_autograd_allows():
    def forward(self, x):
        hidden = self.first(x * 2 + self.words(torch.arange(6)))
        return self.last(self.norm(hidden).relu()), (spare := self.last(hidden)), spare.add(1).sin()

    def way(net, inputs):
        output, spare, other = net(*inputs)
        inputs[0].zero_()
        spare.mul_(2)
        with torch.no_grad():
            for name, param in net.named_parameters():
                if name.endswith(("first.bias", "last.bias", "words.weight")):
                    param.add_(1)
        loss_of([output, spare, other]).backward()
        return []

    model = between(None, norm=nn.BatchNorm1d(16), words=nn.Embedding(6, 16))
    model._forward = forward
    assert check(model, torch.randn(6, 16), ways=[way])


def _rejected_in_forward(self, h):
    made = F.gelu(h)
    result = self.last(made)
    made[0] += 1
    return result


def _rejected_after(change):
    def way(net, inputs):
        loss = loss_of(output := net(*inputs))
        with torch.no_grad():
            change(net, inputs, output)
        loss.backward()

    return way


def test_what_autograd_rejects_is_still_rejected():
    x = data(6, 16)
    for function in (_rejected_in_forward, lambda _, h: h.sin().exp().add_(1)):
        check(between(function), x, ways=WAYS, raises=True)
    changes = [
        lambda net, *_: [param.add_(1) for param in net.parameters()],
        lambda _, inputs, __: inputs[0].zero_(),
        lambda _, __, output: output.zero_(),
    ]
    model = nn.Sequential(between(lambda _, h: F.gelu(h)), nn.Tanh())
    check(model, x, ways=map(_rejected_after, changes), raises=True)

    def twice(net, inputs):
        (loss := loss_of(net(*inputs))).backward()
        loss.backward()

    def before_the_second_order(net, inputs):
        loss = net(*inputs).sum()
        (first,) = torch.autograd.grad(loss, inputs, create_graph=True)
        inputs[0].detach().zero_()
        first.sum().backward()

    check(model, x, ways=[twice], raises=True)
    check(Custom(lambda _, x: x.sin()), x, ways=[before_the_second_order], raises=True)


def test_a_replay_refuses_a_source_that_changed_unseen():
    def function(self, h):
        made = self.last(h.sigmoid() * h.tanh())
        return made + Unseen.apply(h, True)

    net = Forced(between(function), POLICIES[0])
    with pytest.raises(gradwire.errors.GradwireError, match="custom kernel"):
        once(net, [data(6, 16)])
