"""Turns a file into runs, in four stages.

1. `sources` makes UTF-8 text of a path. `converting` rewrites JSON and TensorBoard files as lines,
   and `run_folder` reads what `gradwire train` stores beside its metrics.
2. `scan` reads the whole text, after `cleaning` it. Lines that differ only in their digits have
   one shape, and one line of each shape is parsed: by `tables` if it is a row under a header, and
   otherwise by `lines`, with the words in `names` and the patterns in `formats`. `messages` finds
   the errors. A record is one group of numbers that belong together, and usually one line.
3. `columns` holds the numbers as arrays, and finds each record's epoch, step and worker.
4. `splitting` finds where each run begins, `choosing` picks a column for each quantity, and
   `assembly` builds the `Run`.
"""
