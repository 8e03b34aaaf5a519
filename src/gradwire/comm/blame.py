"""Turns what is known of the peers into an error that names the rank at fault."""

from collections.abc import Mapping, Sequence

from gradwire.comm.liveness import SILENCE, Peer

_UNEVEN = "Usual cause: ranks have different numbers of batches. Use gradwire.data.ShardSampler."


def _progress(peer: Peer) -> str:
    steps = peer.status.steps
    return f"It last finished step {steps}." if steps else "It has finished no step."


def _missed(peer: Peer, calls: Mapping[int, str]) -> str:
    """The first of this rank's calls that `peer` has not made."""
    return calls.get(peer.status.calls + 1, calls[max(calls)])


def departure(peers: Sequence[Peer], calls: Mapping[int, str], step: int) -> str | None:
    """Why a wait cannot end, if a peer is gone. `calls` describes this rank's latest calls."""
    # A rank that fails says so first, so one that vanished without a word is the origin.
    lost = [peer for peer in peers if peer.lost_at is not None]
    if lost:
        first = min(lost, key=lambda peer: peer.lost_at or 0.0)
        return (
            f"Rank {first.rank} died at step {step}: its connection closed.\n"
            "Look at that rank's output. Usual causes: an exception, or a kill for lack of memory."
        )
    for peer in peers:
        if peer.left_at is None and peer.silent:
            return (
                f"Rank {peer.rank} died or was cut off at step {step}: it has not answered for "
                f"{SILENCE:.0f} s.\nCheck that its process is running and its network link is up."
            )
    left = [peer for peer in peers if peer.left_at is not None]
    if not left:
        return None
    first = min(left, key=lambda peer: (bool(peer.status.error), peer.left_at or 0.0))
    if first.status.error:
        return first.status.error
    return (
        f"Rank {first.rank} left the job and has not {_missed(first, calls)}. "
        f"{_progress(first)}\n{_UNEVEN}"
    )


def stall(peers: Sequence[Peer], calls: Mapping[int, str], step: int, waited: float) -> str:
    """Why nothing has arrived for `waited` seconds."""
    fewest = min(peer.status.calls for peer in peers)
    behind = [peer for peer in peers if peer.status.calls == fewest]
    if fewest >= max(calls):
        return (
            f"Nothing has arrived for {waited:.0f} s at step {step}, though every other rank has "
            f"made as many calls as this one, which last {calls[max(calls)]}.\n"
            "Call backward(), clip_grad_norm_() and step() on all ranks in the same order."
        )
    lines = [
        f"Rank {peer.rank} has not {_missed(peer, calls)} (waited {waited:.0f} s). "
        f"{_progress(peer)}"
        for peer in behind
    ]
    return "\n".join([*lines, f"{_UNEVEN} If that rank is only slow, raise timeout=."])
