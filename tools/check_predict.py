"""Prints a table of docs/figures.md: `gradwire predict` against `gradwire bench`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gradwire.bench import results, summary
from gradwire.launch import threads_each

#: The model, whether it is paced, workers, Mbit/s and the compression.
CASES = (
    ("resnet50", True, 2, 300, None),
    ("resnet50", True, 4, 500, None),
    ("transformer", True, 4, 200, "bf16"),
    ("vgg19", True, 4, 300, "2bit"),
    ("resnet50", False, 2, 1000, None),
    ("transformer", False, 2, 1000, None),
    ("lenet", False, 2, 200, None),
)


def gradwire(words: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "gradwire", *words.split()], text=True)


def measured(flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        gradwire(f"bench {flags} --no-baseline --buckets 25 --seconds 5 --json {folder}/out.json")
        (result,) = results.load(Path(folder) / "out.json")
    return summary.summarize(result).standings[0].step_seconds


def main() -> None:
    for model, paced, workers, rate, compression in CASES:
        # Alone, predict would use all cores, and a rank of the benchmark has only its share.
        os.environ["OMP_NUM_THREADS"] = str(threads_each(workers))
        both = f"--model {model} --rate {rate}mbit" + (" --paced" if paced else "")
        coded = f" --compression {compression}" if compression else ""
        step = measured(
            f"{both} --hosts {','.join('1' * workers)}{coded}" + ("" if paced else " --real")
        )
        table = json.loads(gradwire(f"predict {both} --workers {workers} --json"))["predictions"]
        (guess,) = (row["step_seconds"] for row in table if row["compression"] == compression)
        name = f"paced {model}" if paced else model
        name += f", `{compression}`" if compression else ""
        cells = (name, workers, f"{rate:,}", f"{1e3 * step:,.0f}", f"{1e3 * guess:,.0f}")
        print("", *cells, f"{guess / step - 1:+.0%}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
