"""Says why a run does not learn or does not scale, from its log. Nothing here imports torch.

`reading` turns any log into `run.Run` records, `jobs` joins those of one job's files, `rules` judge
them, and `terminal`, `page` and `diagnosis.as_json` report.
"""
