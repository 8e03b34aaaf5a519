"""`gradwire train`: an ordinary training script, built on the library as a user's would be.

This file imports nothing, so that the command line can read `config` without loading torch.
"""
