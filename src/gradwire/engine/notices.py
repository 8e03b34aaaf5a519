"""The log lines that say what gradwire does: its plan, and what costs it the overlap."""

import logging
import os
import sys
import sysconfig
from collections import Counter, deque
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from gradwire.engine.causes import Cause
    from gradwire.engine.tuner import Tuner

log = logging.getLogger("gradwire")

#: A cause is named once it has held up this share of the bytes in some of the latest rounds.
_SHARE, _TIMES, _WINDOW = 0.25, 3, 8
_OURS = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__)
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Notices:
    """It `speaks` on one rank, and says each thing once."""

    def __init__(self, *, speaks: bool, said: set[object]) -> None:
        self.speaks, self._said = speaks, said
        self._bytes: Counter[Cause] = Counter()
        self._places: dict[Cause, str] = {}
        self._recent: deque[list[Cause]] = deque(maxlen=_WINDOW)
        self._passes = self._crowded_steps = 0

    def lose(self, cause: "Cause", nbytes: int, place: str | None = None) -> None:
        """Note bytes that do not overlap, through a line of the script or else the running one."""
        if self.speaks and cause.cure and cause not in self._said:
            self._bytes[cause] += nbytes
            if cause not in self._places:
                self._places[cause] = place or users_line()

    def count_round(self, overlapping: int) -> None:
        """A round begins. The plan of the last one left `overlapping` bytes in flight."""
        self._passes += 1
        heavy = [cause for cause, lost in self._bytes.items() if lost > _SHARE * overlapping > 0]
        self._recent.append(heavy)
        for cause in heavy:
            if sum(cause in each for each in self._recent) >= _TIMES:
                text = f"The overlap with forward is lost at {self._places[cause]}: {cause.what}."
                self._warn(cause, f"{text} {cause.cure}.")
        self._bytes.clear()
        self._places.clear()

    def count_step(self, *, by_closure: bool) -> None:
        passes, self._passes = self._passes, 0
        if passes:
            self._crowded_steps = self._crowded_steps + 1 if passes > 1 and not by_closure else 0
        if self._crowded_steps == _TIMES:
            self._warn(
                "passes",
                f"{passes} backward passes are averaged before each step() at {users_line()}, and "
                "each sends all gradients. If they accumulate, put all but the last inside "
                "no_sync().",
            )

    def tell_plan(self, tuner: "Tuner") -> None:
        if not self.speaks or "plan" in self._said or tuner.network is None:
            return
        self._said.add("plan")
        plan, rate = tuner.plan, f"{tuner.network.bandwidth * 8e-6:,.0f} Mbit/s"
        how = f"travel in {len(plan.schedule.slices)} slices, during backward and the next forward"
        if plan.inline:
            how = "travel after backward, since there is little waiting to hide"
        if tuner.routed:
            how += f", and {len(tuner.routed)} as rows or factors"
        _tell(
            f"The plan has settled. At the measured {rate}, gradients {how}. Predicted step: "
            f"{plan.seconds * 1e3:,.0f} ms, a gain of {tuner.predicted_gain():.2f} times over DDP."
        )

    def _warn(self, key: object, text: str) -> None:
        if self.speaks and key not in self._said:
            self._said.add(key)
            log.warning("gradwire: %s", text)


def _tell(text: str) -> None:
    """Log at INFO. A script that has not set logging up sees the line too."""
    if log.hasHandlers() or log.level:
        log.info("gradwire: %s", text)
    else:
        print(f"gradwire: {text}", file=sys.stderr, flush=True)


def users_line() -> str:
    """The innermost running line of the user's own code, or else of a library."""
    frame, library = sys._getframe(1), None
    while frame.f_back is not None and frame.f_code.co_filename.startswith((*_OURS, *_INSTALLED)):
        if library is None and not frame.f_code.co_filename.startswith(_OURS):
            library = frame if "-packages" in frame.f_code.co_filename else None
        frame = frame.f_back
    lines = [f"{each.f_code.co_filename}:{each.f_lineno}" for each in (frame, library) if each]
    return lines[0] + "".join(f" (in {line})" for line in lines[1:])
