"""From a file to its runs.

sources    paths -> UTF-8 text (`events` and `documents` rewrite TensorBoard and JSON as text)
cleaning   undoes what terminals and pasting did
lines      one line -> named numbers, by the vocabulary in `names` and the tables in `formats`
tables     the same for a row under a header
messages   one line -> a failure from the table in `doctor.failures`
scan       a whole text -> `columns`, reading each shape of line only once; `thinning` bounds them
subjects   which readings of one name are about different things
splitting  where one run ends and the next begins
assembly   the arrays of one run -> a Run
"""
