"""The named rows, and the cases that a row becomes under the command's flags."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradwire.bench.case import FRAMEWORKS, Case
from gradwire.choices import COMPRESSIONS, SHARDS
from gradwire.errors import UsageError

DEFAULT_ROW = "paced-resnet50"
# Where Debian's package dataset-fashion-mnist puts it.
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"

# Every bucket size splits the graph differently, and so costs a compilation of its own.
_COMPILED: dict[str, Any] = {"compile": True, "buckets": (8.0, 25.0), "seconds": 480.0}
_COMPILED_PACED: dict[str, Any] = _COMPILED | {"buckets": (4.0, 10.0, 25.0)}


def _rows() -> Iterator[Case]:
    for model in ("resnet50", "vgg19", "transformer", "deep-transformer"):
        yield Case(name=f"paced-{model}", model=model)
        yield Case(name=f"paced-{model}-clip", model=model, clip="ours")
    habits: dict[str, dict[str, Any]] = {
        "stock-clip": {"clip": "stock"},
        "grad-scaler": {"grad_scaler": True},
        "declared": {"declared": True},
        "compile": _COMPILED_PACED,
    }
    habits["all"] = {name: value for habit in habits.values() for name, value in habit.items()}
    yield Case(name="paced-run", ddp_class=True)
    for name, habit in habits.items():
        yield Case(name=f"paced-run-{name}", ddp_class=True, **habit)
    for delay in (1.0, 20.0):
        yield Case(name=f"paced-resnet50-{delay:g}ms", delay=delay)
    yield Case(name="paced-resnet50-2x2", hosts=(2, 2))
    yield Case(name="paced-resnet50-uneven", hosts=(2, 1))
    full_size: dict[str, Any] = {"paced_mib": 96.0, "paced_step": 0.16, "seconds": 120.0}
    link: dict[str, Any] = {"hosts": (1, 1), "rate": 5e9, "wire_ratio": None}
    yield Case(name="paced-full-size", model="equal-layers", **full_size, **link)

    for model in ("resnet50", "transformer"):
        real = Case(name=model, model=model, paced=False, hosts=(1, 1))
        yield real
        yield replace(real, name=f"{model}-slow-link", wire_ratio=4.0, seconds=420.0)
        yield replace(real, name=f"{model}-fast-link", wire_ratio=0.25)
        yield replace(real, name=f"{model}-loopback", hosts=(2,), wire_ratio=None)
        yield replace(real, name=f"{model}-stock-clip", clip="stock")
        yield replace(real, name=f"{model}-grad-scaler", grad_scaler=True)
        yield replace(real, name=f"{model}-compile", **_COMPILED)
        yield replace(real, name=f"{model}-run", ddp_class=True, clip="stock", **_COMPILED)
        yield replace(real, name=f"{model}-memory", memory=True)
        for framework in FRAMEWORKS:
            yield replace(real, name=f"{model}-{framework}", framework=framework, clip="ours")

    for shard in SHARDS:
        sharded = Case(shard=shard, seconds=240.0)
        yield replace(sharded, name=f"paced-shard-{shard}")
        real = replace(sharded, model="transformer", paced=False, hosts=(1, 1))
        yield replace(real, name=f"transformer-shard-{shard}")
        small: dict[str, Any] = {"model": "equal-layers", "batch": 4, "hosts": (4,), "memory": True}
        yield replace(real, name=f"shard-{shard}-memory", wire_ratio=None, **small)
    yield Case(name="paced-shard-weights-kept", shard="weights", keep_weights=True, seconds=240.0)

    lenet = Case(name="lenet", model="lenet", paced=False, hosts=(1, 1), seconds=60.0)
    yield lenet
    yield replace(lenet, name="lenet-loopback", hosts=(2,), wire_ratio=None)
    yield replace(lenet, name="tiny-tensors", model="tiny-layers", hosts=(2,), wire_ratio=None)

    slow = Case(paced=False, hosts=(1, 1), wire_ratio=3.0, baseline=False, seconds=300.0)
    # DDP's step takes over 10 s here, and one tensor is 71% of any bucket.
    yield replace(
        slow, name="vgg19", model="vgg19", buckets=(4.0, 25.0), finalists=1, seconds=420.0
    )
    yield replace(slow, name="translator", model="translator")
    yield replace(slow, name="translator-sparse", model="translator", sparse_peer=True)
    for compression in COMPRESSIONS:
        yield replace(slow, name=f"resnet50-{compression}", compression=compression)
    learning: dict[str, Any] = {"model": "lenet", "clip": "ours", "data": FASHION_MNIST}
    yield replace(slow, name="lenet-2bit-accuracy", compression="2bit", **learning)


ROWS = {case.name: case for case in _rows()}


def select(
    names: Sequence[str],
    changes: dict[str, Any],
    *,
    rates: Sequence[float] = (),
    wire_ratios: Sequence[float] = (),
    loopback: bool = False,
) -> list[Case]:
    """One case for each named row and each link, with the fields in `changes` replaced."""
    for name in names:
        if name not in ROWS:
            raise UsageError(f"There is no row {name!r}. See gradwire bench --list.")
    if bool(rates) + bool(wire_ratios) + loopback > 1:
        raise UsageError("--rate, --wire-ratio and --loopback each set the link. Give one.")
    links: list[dict[str, Any]] = [{"rate": rate, "wire_ratio": None} for rate in rates]
    links += [{"rate": None, "wire_ratio": ratio} for ratio in wire_ratios]

    cases = []
    for name in names or [_nearest_row(changes)]:
        row = ROWS[name]
        fields = dict(changes)
        hosts = fields.get("hosts", row.hosts)
        if loopback or (len(hosts) == 1 and not links):
            fields |= {"hosts": (sum(hosts),), "rate": None, "wire_ratio": None}
            fields.setdefault("delay", 0.0)
        elif not row.shaped:
            fields["wire_ratio"] = 1.0
        if fields.get("compile"):
            fields = (_COMPILED_PACED if fields.get("paced", row.paced) else _COMPILED) | fields
        for link in links or [{}]:
            case = replace(row, **(fields | link))
            # A row's name promises that row's case, however long it is measured for.
            if replace(case, seconds=row.seconds, baseline=row.baseline) != row:
                case = replace(case, name=f"{name} (changed)" if names else "custom")
            if not case.paced and {"paced_mib", "paced_step"} & changes.keys():
                raise UsageError("--paced-mib and --paced-step shape a paced model. Add --paced.")
            cases.append(case)
    return cases


def _nearest_row(changes: dict[str, Any]) -> str:
    """Real compute wants a core a rank, so a custom real case starts from a row of two ranks."""
    paced = changes.get("paced", changes.get("device", "cpu") == "cpu")
    return DEFAULT_ROW if paced else "resnet50"
