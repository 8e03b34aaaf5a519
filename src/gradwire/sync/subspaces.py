"""A Subspace's starting weights are no parameters of it, yet they too must be rank 0's."""

from torch import nn

from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.errors import UsageError
from gradwire.subspace.module import Subspace
from gradwire.sync import replicas


def start_from_first(link: Link, model: nn.Module) -> None:
    """Collective, for ranks with equal parameters. Weights travel only if fingerprints differ."""
    for subspace in (module for module in model.modules() if isinstance(module, Subspace)):
        prints = collectives.all_gather_json(link, subspace.fingerprint(), "described its subspace")
        mine = [subspace.projection, subspace.seed]
        kinds = collectives.all_gather_json(link, mine, "described its projection")
        if any(kind != kinds[0] for kind in kinds):
            raise UsageError(
                f"The Subspace's projection and seed differ between ranks: {kinds}.\n"
                "Pass the same ones on every rank."
            )
        if len(set(prints)) > 1:
            tensors = subspace.starting_weights()
            named = [(f"{at} of the Subspace's model", each) for at, each in enumerate(tensors)]
            replicas.check_alike(link, named, [], {})
            collectives.broadcast(link, tensors, "received the starting weights")
