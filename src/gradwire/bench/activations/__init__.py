"""`gradwire bench activations`: memory and step time of mirroring, beside stock checkpointing.

`rows` names the models and holds their results, and `workloads` builds them. `measuring` trains
each in every way, and `report` prints and plots the results.
"""
