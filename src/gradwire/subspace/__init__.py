"""Training in a random subspace (Li et al., 2018): the weights are `w0 + P z`, and only z learns.

`module` has the `Subspace` class and its saved format. For each forward pass, `projections`
computes P z with the help of `hadamard`, `layout` cuts the result into the model's weights, and
`swap` puts those in the places of the model's parameters. `search` finds the smallest subspace that
solves a task.

This file imports nothing, so that the command line can read `search` without loading torch.
"""

__all__: list[str] = []
