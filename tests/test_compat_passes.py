"""Pins where torch runs a module's call and a backward pass."""

import torch
from torch import nn

from gradwire.compat import passes
from ranks import exit_code_of


def intercepting():
    seen, model = [], nn.Sequential(nn.Linear(2, 2))

    def around_call(call, module, *args):
        seen.append(type(module).__name__)
        return call(module, *args)

    def around_backward(run, *args, **kwargs):
        seen.append("backward")
        return run(*args, **kwargs)

    with passes.intercepted(around_call, around_backward):
        loss = model(torch.ones(2)).sum()
        torch.autograd.grad(loss, model[0].bias, retain_graph=True)
        loss.backward()
    (net := torch.compile(model, backend="eager"))(torch.ones(2))
    assert seen == ["Sequential", "Linear", "backward", "backward"]
    with passes.intercepted(around_call, around_backward):
        net(model(torch.ones(2)))
    assert seen[4:] == ["OptimizedModule"] and "_call_impl" not in vars(type(net))


def test_calls_and_passes_are_intercepted_and_beside_a_compiler_only_its_modules():
    assert exit_code_of(intercepting) == 0
