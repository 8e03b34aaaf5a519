"""`gradwire train`: an ordinary training script, built on the library as a user's would be.

`run` starts the workers, and `config` checks the flags. Each rank then makes a `session`: `setup`
opens the data as a `task` (`classification` or `translation`) and builds the model, perhaps from
the user's `factories`, and `recipe` chooses the optimizer. The session's loop has the `trainer`
make steps on batches from the `loader`. Rank 0 prints the `progress`, runs the `live_doctor`, and
writes `metrics` and each `checkpoint` to the run's `folder`.

Every random stream follows from the seed and the position in the run (`seeding`). So a checkpoint
holds no generator's state, and any number of workers can resume it.

`elastic` runs the same session in an ElasticJob, and `intrinsic` runs the trainer once for each
trial of `gradwire intrinsic-dim`. `speedometer` is public, and serves any training loop.

This file imports nothing, so that the command line can read `config` without loading torch.
"""
