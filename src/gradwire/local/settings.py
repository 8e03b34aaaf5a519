"""The options of local steps, and the schedule that follows from them."""

import math
from dataclasses import dataclass

from gradwire.errors import UsageError

_MOST_FRAGMENTS = 8


@dataclass(frozen=True)
class Settings:
    """With no `momentum`, it grows with the number of rounds."""

    steps: int
    lr: float | None = None
    momentum: float | None = None

    @property
    def fragments(self) -> int:
        return min(self.steps, _MOST_FRAGMENTS)

    @property
    def delay(self) -> int:
        """The steps that a fragment has for its journey: its own turn on the link, and the next."""
        return min(self.steps, -(-2 * self.steps // self.fragments))

    def due(self, step: int) -> int | None:
        """The fragment that leaves after `step`, counted from 1."""
        turns = [(each + 1) * self.steps // self.fragments for each in range(self.fragments)]
        place = (step - 1) % self.steps + 1
        return turns.index(place) if place in turns else None

    def outer(self, round: int) -> tuple[float, float]:
        """The outer optimizer's rate and Nesterov momentum in a round, counted from 0."""
        momentum = self.momentum
        if momentum is None:
            momentum = 0.3
        return 1.0 if self.lr is None else self.lr, momentum


def checked(
    steps: object, lr: object, momentum: object, *, kvstore: str, shards: bool
) -> Settings | None:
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
    return Settings(steps, lr, momentum)
