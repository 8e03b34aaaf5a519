"""Time and peak memory of `gradwire doctor`: time_doctor.py [MEGABYTES of log, by default 100]"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

chance = random.Random(0)


def speedometer(step: int, loss: float) -> str:
    speed = f"Speed: {chance.uniform(900, 1100):.2f} samples/sec"
    return f"Epoch[{step // 1000}] Batch [{step % 1000}] {speed} accuracy={1 - loss / 2.6:f}"


#: Each makes the record of a step.
STYLES: dict[str, Callable[[int, float], str]] = {
    "MXNet's lines": lambda step, loss: f"2017-11-03 12:00:00,741 {speedometer(step, loss)}\n",
    "short lines": lambda step, loss: f"step {step} loss {loss:.3f}\n",
    "eight ranks": lambda step, loss: f"[rank{step % 8}]: step {step // 8} loss {loss:.4f}\n",
    "lines with hashes": lambda step, loss: (
        f"step {step} loss {loss:.3f} file {chance.getrandbits(64):x}\n"
    ),
    "CSV": lambda step, loss: "step,loss,acc\n" * (not step) + f"{step},{loss:.4f},0.5\n",
    "the densest CSV": lambda step, loss: "loss,acc\n" * (not step) + f"{3 * loss:.0f},1\n",
    "CRLF": lambda step, loss: f"step {step} loss {loss:.3f}\r\n",
    "a flood of errors": lambda step, _: f"[rank{step % 8}]: RuntimeError: NCCL error {step}\n",
    "no two lines alike": lambda step, loss: (
        f"step {step} loss {loss:.3f} {''.join(chance.choices('ghijklmnop', k=9))}\n"
    ),
    "JSON lines": lambda step, loss: json.dumps({"step": step, "loss": loss, "lr": 1e-4}) + "\n",
    "one line": lambda step, loss: speedometer(step, loss) + " ",
    "one irregular line": lambda step, _: (
        f"loss {chance.random():.2f} {step} {'a' * chance.randint(1, 9)} "
    ),
}


def main(megabytes: str = "100") -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"
        for name, record in STYLES.items():
            with path.open("w") as file:
                left = float(megabytes) * 1e6
                for step in count():
                    loss = 0.3 + 2 * math.exp(-step / 1e5) + 0.05 * chance.random()
                    if (left := left - file.write(record(step, loss))) <= 0:
                        break
            started = time.perf_counter()
            command = [sys.executable, "-m", "gradwire", "doctor", "--json", str(path)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                runs = json.load(process.stdout)["runs"]
                peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
            seconds = time.perf_counter() - started
            print(f"{name}: {seconds:.1f} s, {peak:.0f} MB, {runs[0]['verdict']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
