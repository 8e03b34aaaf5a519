"""The options of local steps, and the schedule that follows from them."""

import math
from dataclasses import dataclass

from gradwire.errors import UsageError

_MOST_FRAGMENTS = 8
#: A fragment travels for a quarter of a round.
_JOURNEYS = 4
#: The default momentum grows to this in so many rounds. Early rounds move too far to extrapolate.
_MOMENTUM, _RAMP_ROUNDS = 0.4, 15
_KEPT = 0.25


@dataclass(frozen=True)
class LocalSettings:
    """With no `momentum`, it grows with the number of rounds."""

    steps: int
    lr: float | None = None
    momentum: float | None = None

    @property
    def fragments(self) -> int:
        return min(self.steps, _MOST_FRAGMENTS)

    @property
    def delay(self) -> int:
        """The steps from a fragment's leaving to its outer step."""
        return max(1, self.steps // _JOURNEYS)

    @property
    def kept(self) -> float:
        """The share that a fragment keeps of its host's progress during those steps.

        That progress partly corrects the same errors as the outer step, so all of it overshoots.
        In a short round, it is most of the work.
        """
        return _KEPT if self.steps >= _JOURNEYS else 1.0

    def due(self, step: int) -> int | None:
        """The fragment that leaves after `step`, counted from 1."""
        turns = [(each + 1) * self.steps // self.fragments for each in range(self.fragments)]
        place = (step - 1) % self.steps + 1
        return turns.index(place) if place in turns else None

    def outer(self, round: int) -> tuple[float, float]:
        """The outer optimizer's rate and Nesterov momentum in a round, counted from 0."""
        momentum = self.momentum
        if momentum is None:
            momentum = _MOMENTUM * min(1, (round + 1) / _RAMP_ROUNDS)
        return 1.0 if self.lr is None else self.lr, momentum


def checked(
    steps: object, lr: object, momentum: object, *, kvstore: str, shards: bool
) -> LocalSettings | None:
    """The settings for the arguments `local_steps`, `outer_lr` and `outer_momentum`."""
    if steps is None:
        if lr is not None or momentum is not None:
            raise UsageError("outer_lr and outer_momentum act on local steps. Add local_steps.")
        return None
    if type(steps) is not int or steps < 1:
        raise UsageError(f"local_steps must be a whole number from 1 up, not {steps!r}.")
    if not (lr is None or (isinstance(lr, int | float) and 0 < lr < math.inf)):
        raise UsageError(f"outer_lr must be a positive number, not {lr!r}.")
    if not (momentum is None or (isinstance(momentum, int | float) and 0 <= momentum < 1)):
        raise UsageError(f"outer_momentum must be at least 0 and below 1, not {momentum!r}.")
    if shards or kvstore == "dist_async":
        raise UsageError(
            "With local_steps, each host trains a whole model of its own.\n"
            'Leave out shard, shard_optimizer and kvstore="dist_async".'
        )
    return LocalSettings(steps, lr, momentum)
