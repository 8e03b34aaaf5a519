"""gradwire under DDP's own class, for scripts that were written for DDP.

wrapper     the class, and when it leaves the work to torch
replica     its hold on a reducer, and its statistics
adoption    takes over the steps of the script's own optimizers
replacing   puts the class in DDP's place, for `gradwire run` and the adapters
"""
