"""Runs the CUDA tests and the benchmarks that one GPU allows, and writes report.md in a folder."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS, GRACE_SECONDS = 460, 10
#: With a batch for each. A CPU has no time for the real ones.
MODELS, REHEARSAL_MODELS = {"resnet50": 128, "gpt2-small": 8}, {"lenet": 64}
LINES_REPORTED = 60


@dataclass(frozen=True)
class Part:
    title: str
    #: What follows `python`.
    arguments: str
    #: Its limit leaves time for the later parts.
    seconds: float


def parts(*, rehearse: bool) -> Iterator[Part]:
    device, models = ("cpu", REHEARSAL_MODELS) if rehearse else ("cuda", MODELS)
    # Each of pytest's workers runs up to four ranks.
    workers = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    yield Part("Tests", f"-m pytest -q -n {workers} --dist load tests/test_cuda.py", 240)
    for model, batch in models.items():
        flags = f"--model {model} --batch {batch} --device {device}"
        yield Part(f"{model} on one rank", f"tools/time_one_rank.py {flags} --seconds 12", 60)
    for model, batch in models.items():
        flags = f"--model {model} --batch {batch} --device {device} --real --hosts 2 --loopback"
        flags += " --no-baseline --buckets 25,100 --seconds 40"
        yield Part(f"{model} on two ranks", f"-m gradwire bench {flags}", 90)


def run(part: Part, seconds: float, log: Path, *, rehearse: bool) -> str:
    """Returns how it ended."""
    if seconds <= 0:
        log.write_text("")
        return "not started: no time was left"
    env = os.environ | {"PYTHONPATH": str(ROOT / "src"), "REHEARSE": "1" if rehearse else ""}
    command = [sys.executable, *part.arguments.split()]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return f"failed with status {status}" if (status := process.wait(seconds)) else "passed"
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    finally:
        stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """After SIGINT, pytest still prints the failures so far."""
    for number in (signal.SIGINT, signal.SIGKILL):
        try:
            os.killpg(process.pid, number)
            process.wait(GRACE_SECONDS)
        except (ProcessLookupError, subprocess.TimeoutExpired):
            continue


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, to test this tool")
    args, end = parser.parse_args(), time.monotonic() + DEADLINE_SECONDS
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Install a CUDA build of torch, or add --rehearse.")
    args.folder.mkdir(parents=True, exist_ok=True)
    name = "the CPU, as a rehearsal" if args.rehearse else torch.cuda.get_device_name()
    report, passed = f"# gradwire on {name}\n\ntorch {torch.__version__}\n", True
    for number, part in enumerate(parts(rehearse=args.rehearse)):
        log, started = args.folder / f"part{number}.log", time.monotonic()
        ending = run(part, min(part.seconds, end - started), log, rehearse=args.rehearse)
        passed &= ending == "passed"
        print(line := f"{part.title}: {ending} ({time.monotonic() - started:.0f} s)", flush=True)
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-LINES_REPORTED:])
        report += f"\n## {line}\n\n```\n$ python {part.arguments}\n{tail}\n```\n"
        (args.folder / "report.md").write_text(report)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
