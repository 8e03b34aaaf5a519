"""Pins what an elastic job needs of torch's private parts, and how state travels without pickle."""

import json
import socket
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

from gradwire.compat import recovery
from gradwire.elastic import store_client
from gradwire.engine.snapshot import Snapshot
from gradwire.errors import UsageError


def test_a_scaler_can_begin_a_step_again():
    scaler, param = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([param])
    scaler.scale(param.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    recovery.forget_unscaling(scaler)
    scaler.unscale_(optimizer)


def test_a_lost_store_logs_no_stack_trace_while_warnings_are_off(capfd, monkeypatch):
    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", raising=False)

    def logged():
        server = store_client.serve(socket.create_server(("127.0.0.1", 0)))
        client = store_client.connect("127.0.0.1", server.port, 5)
        assert store_client.read(client, "absent") == b""
        del server
        with pytest.raises(RuntimeError):
            store_client.read(client, "absent")
        return capfd.readouterr().err

    with recovery.without_cpp_warnings():
        assert not logged()
    assert "TCPStore" in logged()


def travelled(value):
    sent = Snapshot.of(value, "It")
    arrived = Snapshot.empty(json.loads(json.dumps(sent.outline())))
    for ours, theirs in zip(arrived.parts(), sent.parts(), strict=True):
        ours.copy_(theirs)
    return arrived.value(torch.device("cpu"))


def test_state_arrives_with_its_types_and_layouts():
    plain = [Counter({3: 1}), OrderedDict(a=(1, "list")), deque([0.5], 4), {float("inf")}, b"\0"]
    plain += [torch.bfloat16, torch.Size([2]), np.float32(0.1), None, {(1, 2): []}]
    assert list(map(repr, travelled(plain))) == list(map(repr, plain))
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sparse = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    tensors = [image, sparse, torch.tensor(3), torch.ones(0), torch.ones(2, 2) > 0, np.eye(2)]
    found = travelled(tensors)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert found[0].stride() == image.stride() and not found[1].is_coalesced()


def test_state_that_needs_pickle_is_refused():
    with pytest.raises(UsageError, match="It holds a function"):
        travelled({"schedule": lambda: None})
