"""Elastic training: the job goes on when a rank is lost, and takes in one that comes.

Every change of ranks takes one way. The generation ends, which fails its links, so the user's
function raises. Each rank rolls back to the last commit of its `journal`. The ranks that are left
reach an `agreement` on the next generation, `merge` their states, and call the function again.

A fault can strike when some tensors have had a step's update and others have not. The step is then
made again, on the whole batch and from the weights that it first started from. Tensors that were
updated keep that result. So each has one update a step, from the gradient of the whole batch.

Each rank serves a small store, which holds its note, and reads the stores of its `peers`. It finds
them in the `directory`. `membership` runs the agreement on those notes.
"""
