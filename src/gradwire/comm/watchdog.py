"""Holds collectives on a GPU to the link's deadlines.

The host only enqueues them. If a peer is gone, the stream stands still, and the script may then
block in a call such as `loss.item()`, where no error can reach it. So a thread waits for each
collective through the link, which can name the peer.

An aborted collective leaves a partial sum, which the updates that are enqueued behind it would
apply. So results turn into NaN first. A script that is blocked would go on to save those weights
over a good checkpoint. So it is ended instead, as torch's own watchdog does under DDP.
"""

import logging
import math
import os
import threading
import time
from queue import SimpleQueue

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm.link import Link, poll
from gradwire.errors import GradwireError

#: Seconds after a fault: for collectives to end by themselves, and for the script to get the error.
_TO_FINISH, _TO_NOTICE = 1.0, 5.0


class Watchdog:
    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._events = link, SimpleQueue[devices.Event | None]()
        # CUDA loads a kernel at its first launch, which may wait for the device. So fill once now.
        self._aborted = torch.empty((), dtype=torch.bool, device=device).fill_(False)
        # torch deals streams from a pool for each priority, and this must not be one that is stuck.
        self._free_stream = devices.Stream.new(device, urgent=True)
        link.before_abort = self._spoil_results
        link.serve(self._run, lambda: self._events.put(None))

    def watch(self, event: devices.Event) -> None:
        self._events.put(event)

    def spoil_if_aborted(self, result: Tensor) -> None:
        """Call it on the stream of the collective, straight after that."""
        if result.is_floating_point():
            result.masked_fill_(self._aborted, math.nan)

    def _spoil_results(self) -> None:
        filled = self._free_stream.run(lambda: self._aborted.fill_(True), after_caller=False)
        poll(lambda: filled.done, _TO_FINISH)

    def _run(self) -> None:
        while (event := self._events.get()) is not None:
            self._follow(event)

    def _follow(self, event: devices.Event) -> None:
        link, me = self._link, {threading.get_ident()}
        try:
            link.wait(lambda: event.done, counted=False)
        except GradwireError as error:
            since = time.monotonic()
            while not poll(lambda: event.done, _TO_FINISH):
                if link.told - me or link.recoverable:
                    return link.abort_groups()
                if time.monotonic() - since > _TO_NOTICE:
                    logging.getLogger("gradwire").error(
                        "gradwire: %s\nRank %d ends, since its GPU would wait for ever. Restart "
                        "from a checkpoint.",
                        error,
                        link.rank,
                    )
                    os._exit(1)
        return None
