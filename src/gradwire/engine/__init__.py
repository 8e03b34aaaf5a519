"""Averages a model's gradients during backward, and applies each update when its weight is needed.

docs/core.md explains the phases, the threads and who owns which state. A dense gradient's way:

collector   hears of it from autograd
reducer     opens a round for the backward pass, and closes it
round       finds its bucket, and later waits for that
bucket      hands it to the exchange (`gradwire.comm`), and queues what is to be done with it
gates       put off the update, behind a `guard` on the weight
"""
