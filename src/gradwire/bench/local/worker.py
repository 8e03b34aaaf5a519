"""One rank's part in a row of local steps. `gradwire bench` starts this module for each rank."""

import json
import os
import sys

from gradwire.bench import worker
from gradwire.bench.job import JOB_VARIABLE
from gradwire.bench.local import lessons, quality, speed
from gradwire.bench.rows import FASHION_MNIST
from gradwire.launch import exit_status


def main() -> int:
    job, crew = json.loads(os.environ[JOB_VARIABLE]), worker.join()
    if job["row"] == "local-steps":
        lines = speed.paced(crew, job["switch"], job["seconds"])
    else:
        text = job["row"].endswith("text")
        lesson = (
            lessons.Text(job["data"]) if text else lessons.Pictures(job["data"] or FASHION_MNIST)
        )
        lines = quality.compare(crew, job["switch"], lesson, quality.RUN_STEPS)
    for line in lines:
        if crew.rank == 0:
            print(line, flush=True)
    crew.barrier()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
