"""Says why a run does not learn or does not scale, from its log. Nothing here imports torch.

`reading` turns any log into `Run` objects (`run`), which hold a series for each quantity and the
lines that report `failures`. `jobs` joins the runs of one job's files. `diagnosis` applies the
`rules` to each run, drops the findings that another one explains, and gives a verdict. `comparison`
sets two runs side by side. `terminal` and `page` report as text and as HTML.

The rules see only a `Run`, so they work alike on every tool's log, and on a live run's metrics.
"""
