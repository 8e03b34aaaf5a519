"""`chunked_cross_entropy` against `F.linear_cross_entropy`, which needs torch 2.13 or later.

Each way computes a mean loss and its gradients on the CPU. The ways take turns in each round. The
error is that of the least accurate gradient, as a relative norm, against the stock loss in float64.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gradwire
from gradwire.bench.activations.measuring import peak_bytes
from gradwire.bench.rounds import interleave, paired_ratio, timed

#: Takes the hidden states, the weight, the targets and the bias.
Loss = Callable[..., Tensor]


def stock(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor, **options: float) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias), target, **options)


def ways(chunks: list[int], low_precision: bool) -> dict[str, Loss]:
    def by_torch(**chunking: object) -> Loss:
        options = nn.LinearCrossEntropyOptions(**chunking)
        return lambda hidden, weight, target, bias, **others: F.linear_cross_entropy(
            hidden, weight, target, linear_bias=bias, options=options, **others
        )

    found = {"stock": stock, "gradwire": gradwire.chunked_cross_entropy, "torch": by_torch()}
    for rows in chunks:
        found[f"gradwire, {rows} rows"] = partial(gradwire.chunked_cross_entropy, chunk_size=rows)
        for policy in ("compact", "accurate") if low_precision else ("compact",):
            found[f"torch, {rows} rows, {policy}"] = by_torch(
                batch_chunk_size=rows, acc_policy=policy, acc_dtype=torch.float32
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1600)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--classes", type=int, default=16_000)
    parser.add_argument("--chunks", type=int, nargs="*", default=[128, 256, 512])
    parser.add_argument("--precision", choices=["float32", "bfloat16", "autocast"])
    parser.add_argument("--ignored", type=float, default=0.0, help="the share of padding")
    parser.add_argument("--smoothing", type=float, default=0.0)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    warnings.simplefilter("once")

    torch.manual_seed(0)
    dtype = torch.bfloat16 if args.precision == "bfloat16" else torch.float32
    head = nn.Linear(args.width, args.classes, dtype=dtype)
    inputs = [torch.randn(args.rows, args.width, dtype=dtype), head.weight, head.bias]
    target = torch.randint(args.classes, (args.rows,))
    target[torch.rand(args.rows) < args.ignored] = -100

    def gradients(loss: Loss, tensors: list[Tensor] = inputs) -> tuple[Tensor, ...]:
        hidden, weight, bias = leaves = [each.detach().requires_grad_() for each in tensors]
        with torch.autocast("cpu", enabled=args.precision == "autocast"):
            mean = loss(hidden, weight, target, bias, label_smoothing=args.smoothing)
        return torch.autograd.grad(mean, leaves)

    exact = gradients(stock, [each.double() for each in inputs])
    field = ways(args.chunks, dtype != torch.float32)
    turns = {name: partial(timed, partial(gradients, loss)) for name, loss in field.items()}
    seconds = interleave(turns, args.seconds, warm_up=True)
    print("| Way | ms | Time over gradwire's | Peak with gradients, MiB | Error |")
    print("|---|--:|---|--:|--:|")
    for name, loss in field.items():
        pairs = zip(gradients(loss), exact, strict=True)
        error = max(float((found - true).norm() / true.norm()) for found, true in pairs)
        milliseconds = 1000 * statistics.geometric_mean(seconds[name])
        ratio = paired_ratio(seconds[name], seconds["gradwire"])
        peak = peak_bytes(partial(gradients, loss)) / 2**20
        print(f"| {name} | {milliseconds:.0f} | {ratio} | {peak:.1f} | {error:.1e} |")


if __name__ == "__main__":
    main()
