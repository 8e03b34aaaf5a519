"""The scenarios of elastic training and balancing.

`rows` decides what to measure. `jobs` starts each contender's processes, which a row can then
kill, stop or cut off. Each `worker` writes down when it ends each step.
"""
