"""A pool of real worker processes, joined in one Gloo job and reused from test to test."""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from gradwire import compat

SIZE = 4
_groups = {}


def _serve(rank, path, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(path, SIZE)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=SIZE, timeout=timedelta(seconds=90)
    )
    for size in range(1, SIZE + 1):
        _groups[size] = dist.new_group(list(range(size)))
    # Tests collect garbage, and torch's own objects are many.
    gc.freeze()
    while True:
        try:
            module, name, size, args = pipe.recv()
        except EOFError:
            return
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
                result = True, getattr(importlib.import_module(module), name)(_groups[size], *args)
        except BaseException:
            result = False, traceback.format_exc()
        # Plain pickle copies tensors; multiprocessing's would move them to shared memory.
        pipe.send_bytes(pickle.dumps(result))
        del result
        # A rank that is alone does not time its loader once anything has been compiled.
        if compat.compiler_is_used():
            torch.compiler.reset()


class Ranks:
    """`run(function, size, *args)` calls `function(group, *args)` on `size` ranks."""

    def __init__(self):
        self._workers = []
        self._folder = None

    def run(self, function, size, *args, seconds=60):
        if not self._workers:
            self._start()
        try:
            pipes = [pipe for _, pipe in self._workers[:size]]
            for pipe in pipes:
                pipe.send((function.__module__, function.__name__, size, args))
            return self._results(pipes, time.monotonic() + seconds)
        except BaseException:
            # The others may be stuck in a collective, so the next test gets new workers.
            self.stop()
            raise

    def stop(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
        if self._folder is not None:
            self._folder.cleanup()

    def _results(self, pipes, deadline):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"no answer from ranks {[pipes.index(pipe) for pipe in waiting]}"
            for pipe in ready:
                worked, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert worked, f"rank {pipes.index(pipe)} raised:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(SIZE):
            ours, theirs = context().Pipe()
            path = os.path.join(self._folder.name, "store")
            process = context().Process(target=_serve, args=(rank, path, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def context():
    """Forks from a server that has imported torch, which makes a new process cheap."""
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(
        ["torch", "torch._dynamo", "gradwire.optimizer", "gradwire.train.run"]
    )
    return forking


def exit_code_of(function):
    """Run `function` in a fresh process, which has none of this one's state."""
    process = context().Process(target=function)
    process.start()
    process.join(60)
    return process.exitcode


def in_a_child(function):
    """What `function` returns or raises in a forked process."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(theirs, pickle.dumps(function()))
        except Exception as error:
            os.write(theirs, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        result = pickle.loads(pipe.read())
    os.waitpid(child, 0)
    return result


@contextlib.contextmanager
def logged():
    """The level and text of each line that gradwire logs."""
    lines, log, handler = [], logging.getLogger("gradwire"), logging.Handler()
    handler.emit = lambda record: lines.append((record.levelno, record.getMessage()))
    log.setLevel(logging.INFO)
    try:
        with patched(log, "handlers", [handler]):
            yield lines
    finally:
        log.setLevel(logging.NOTSET)


@contextlib.contextmanager
def patched(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
