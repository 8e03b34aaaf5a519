"""`gradwire check`: tests a job's hosts, links and devices, and gradwire against DDP on them.

`run` takes the `inventory`, measures the `links` and runs the `trial`, into one `results.Results`.
`verdict` judges those, and `report` prints them.
"""

__all__: list[str] = []
