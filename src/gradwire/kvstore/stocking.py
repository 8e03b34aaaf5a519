"""Moves whole values and optimizer states between a worker and the pages that hold their parts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm import collectives
from gradwire.errors import UsageError
from gradwire.kvstore import arguments
from gradwire.kvstore.arguments import Key
from gradwire.kvstore.node import Node
from gradwire.kvstore.post import Header, Scope
from gradwire.kvstore.server import LAST
from gradwire.kvstore.states import describe_state, rebuild_state
from gradwire.updater import State


def init(node: Node, new: Mapping[Key, Tensor], *, on_device: bool = False) -> None:
    """Add keys with rank 0's values, in host memory or beside this worker's own. Collective."""
    forms = [[key, _form(tensor)] for key, tensor in new.items()]
    sizes = {str(key): len(t.coalesce().values()) for key, t in new.items() if t.is_sparse}
    found = node.meet("init", [forms, sizes])
    first = dict(found[0][0])
    for rank, theirs in enumerate(dict(forms) for forms, _ in found):
        if differing := [key for key in (*first, *theirs) if first.get(key) != theirs.get(key)]:
            one, other = (each.get(differing[0], "not in this init()") for each in (first, theirs))
            raise UsageError(
                f"Key {differing[0]!r} is {one} on rank 0 but {other} on rank {rank}. "
                "Initialise the same keys alike on all workers."
            )
    copies = {key: _blank(node, new[key], found[0][1].get(str(key))) for key in first}
    collectives.broadcast(
        node.link, [p for parts in copies.values() for p in parts], "called init()"
    )
    with node.server.lock:
        for key, parts in copies.items():
            node.entries[key] = arguments.entry_of(new[key])
            node.directory.add(key, node.entries[key])
            _stock(node, key, parts, new[key].device if on_device else devices.HOST)
    # No worker may push before every server has its pages.
    node.meet("init")


def fetch_states(node: Node) -> dict[Key, State]:
    """Fetch the optimizer's states from all servers, as whole tensors."""
    node.settle()
    node.editions["dump"] += 1
    replies: list[tuple[Header, Sequence[Tensor]]] = []
    ticket = node.tickets.issue(node.link.size, lambda *reply: replies.append(reply))
    node.tell_all({"op": "dump", "ticket": ticket.number, "edition": node.editions["dump"]}, LAST)
    node.tickets.wait(ticket)
    found: dict[Key, State] = {}
    for header, parts in (reply for reply in replies if "name" in reply[0]):
        slot = node.directory.pages[header["page"]].slots[header["start"]]
        state, value = found.setdefault(slot.key, {}), rebuild_state(header, parts, slot.shape)
        if not parts or header["single"]:
            state[header["name"]] = value
            continue
        if header["name"] not in state:
            state[header["name"]] = value.new_zeros(node.entries[slot.key].shape)
        state[header["name"]].view(-1)[slot.start : slot.stop] = value.view(-1)
    return {key: found[key] for key in node.entries if key in found}


def load_states(node: Node, states: Mapping[Key, State]) -> None:
    """Replace the states of all keys, unless another worker has done so for this call."""
    node.settle()
    node.editions["load"] += 1
    for key, homes in node.directory.homes.items():
        state = {
            n: v.cpu().contiguous() if isinstance(v, Tensor) else v
            for n, v in states.get(key, {}).items()
        }
        for page, place in homes:
            slot = page.slots[place]
            header = {
                "op": "load",
                "edition": node.editions["load"],
                "page": page.number,
                "start": place,
            }
            node.post.send(page.owner, header)
            for name, value in state.items():
                part = (
                    value.view(-1)[slot.start : slot.stop] if getattr(value, "ndim", 0) else value
                )
                fields, parts = describe_state(
                    name, part, whole=torch.empty(slot.shape, device="meta")
                )
                node.post.send(page.owner, header | fields, parts)
    node.ask_all({"op": "flush"})


def overwrite(node: Node, values: Mapping[Key, Tensor]) -> None:
    """Replace stored values, unless another worker has done so for this call."""
    node.editions["set"] += 1
    for key, value in values.items():
        flat = value.detach().cpu().contiguous().view(-1)
        for page, place in node.directory.homes[key]:
            header = {
                "op": "set",
                "edition": node.editions["set"],
                "page": page.number,
                "start": place,
            }
            part = flat[page.slots[place].start : page.slots[place].stop]
            node.post.send(page.owner, header, [part], scope=Scope(page.number, place, place + 1))
    node.ask_all({"op": "flush"})


def _blank(node: Node, value: Tensor, rows: int | None) -> list[Tensor]:
    """Rank 0's value on the CPU, dense or as row numbers and rows; elsewhere, room for it."""
    if node.link.rank == 0:
        value = value.detach().cpu()
        return (
            [value] if rows is None else [value.coalesce().indices()[0], value.coalesce().values()]
        )
    if rows is None:
        return [torch.empty(value.shape, dtype=value.dtype, device="cpu")]
    ids = torch.empty(rows, dtype=torch.int64, device="cpu")
    return [ids, torch.empty(rows, *value.shape[1:], dtype=value.dtype, device="cpu")]


def _stock(node: Node, key: Key, parts: Sequence[Tensor], device: torch.device) -> None:
    flat = parts[0].reshape(-1)
    for page, place in node.directory.homes[key]:
        if page.owner != node.link.rank:
            continue
        slot, stored = page.slots[place], node.server.open_slot(page, device)
        if len(parts) == 1:
            stored.view(-1).copy_(flat[slot.start : slot.stop])
        elif (
            stored.zero_().numel()
            and (mine := (flat >= slot.rows.start) & (flat < slot.rows.stop)).any()
        ):
            rows = parts[1][mine].view(int(mine.sum()), -1)[:, slot.columns]
            stored.view(len(slot.rows), -1)[flat[mine] - slot.rows.start] = rows.to(stored.device)


def _form(tensor: Tensor) -> str:
    return f"{'sparse ' * tensor.is_sparse}{tensor.dtype} {tuple(tensor.shape)}"
