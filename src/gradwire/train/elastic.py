"""`gradwire train --elastic`: the run in an ElasticJob, where any rank may become rank 0."""

import math
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import gradwire
from gradwire.choices import SILENCE
from gradwire.comm import team
from gradwire.errors import GradwireError, PeerError, escaped
from gradwire.launch import WorkerError
from gradwire.train.config import Config, resumed
from gradwire.train.folder import (
    RunFolder,
    find_own_checkpoint,
    is_finished,
    read_metrics,
    saved_step,
)
from gradwire.train.metrics import RunningMeans, tensorboard_writer
from gradwire.train.progress import for_rank
from gradwire.train.session import EpochLoop, Position, Session
from gradwire.world.job import find_elastic_job


def train(flags: Mapping[str, Any]) -> None:
    """Each rank reads its own folder. A new job begins from the furthest checkpoint."""
    config = Config(**flags)
    job = gradwire.ElasticJob(min_ranks=config.min_workers or 1, silence=config.silence or SILENCE)
    saved = find_own_checkpoint(config)
    config = resumed(flags, saved.run["config"]) if saved else config
    config.check_workers(find_elastic_job().size)
    if config.tensorboard:
        tensorboard_writer()
    session = Session(config, saved, job.device, agents=[])
    del saved
    session.make_trainer()
    session.trainer.loader.seek(session.position.epoch, session.position.batch)
    job.settings |= {**session.settings(), "the recipe": asdict(session.recipe)}
    job.report = partial(print, flush=True)
    with closing(ElasticRun(job, session)) as run:
        try:
            job.run(run.train, session.trainer.loader, run=run)
        except (PeerError, WorkerError):
            run.save_last_step()
            raise


class ElasticRun:
    """What every rank keeps so that it can become rank 0: the run's position and its metrics."""

    def __init__(self, job: "gradwire.ElasticJob", session: Session) -> None:
        self._job, self._session, self._out = job, session, session.config.out
        self._folder: RunFolder | None = None
        own = read_metrics(self._out) if self._out and session.resumed else b""
        self._metrics = own[: session.position.metrics_bytes].decode(errors="replace")
        #: This rank's part of the epoch's totals, since the ranks last pooled them.
        self.running = RunningMeans()
        #: Whether the job has begun to train, and whether this rank has taken part.
        self.started = self._took_part = False
        #: Whether rank 0 has a folder that lacks a checkpoint of its own.
        self.save_soon = False

    def state_dict(self) -> dict[str, Any]:
        position = self._session.position
        totals = RunningMeans.of(filter(None, (position.totals, self.running.totals()))).totals()
        return {
            "place": vars(position) | {"totals": totals},
            "metrics": self._metrics,
            "started": self.started,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take another rank's state. It lacks the other ranks' latest totals, so samples are
        recounted.
        """
        position, loader = Position(**state["place"]), self._session.trainer.loader
        assert position.totals is not None
        position.totals["samples"] = min(position.batch * loader.batch_size, len(loader.dataset))
        self._session.position = position
        self._metrics, self.started = state["metrics"], state["started"]
        self.running = RunningMeans()

    def share_metrics(self) -> None:
        """Give all ranks the lines that rank 0 has written. This is a collective call."""
        if self._out is not None:
            start = len(self._metrics.encode())
            new = read_metrics(self._out, start) if self._folder else b""
            self._metrics += team.gather(new.decode(errors="replace"))[0]

    def train(self) -> None:
        """Train with the current generation of ranks, until the end or a change of ranks."""
        job, session = self._job, self._session
        team.share_cores()
        with closing(for_rank(job.rank)) as progress:
            with team.together():
                self._take_folder()
            self.save_soon = team.gather(self._folder is not None and not self._folder.saved)[0]
            if not self.started:
                session.introduce(progress)
            elif not self._took_part:
                step = session.position.step
                print(f"Joined after step {step:,}, as rank {job.rank} of {job.size}.", flush=True)
            self._took_part = True
            EpochLoop(session, progress, self._folder, self).run()

    def save_last_step(self) -> None:
        """Save before this rank stops, unless the folder's checkpoint is at least as recent."""
        session, position = self._session, self._session.position
        if self._out is None or not self._took_part or is_finished(self._out):
            return
        if not all(math.isfinite(param.detach().sum()) for param in session.model.parameters()):
            return
        with suppress(GradwireError):
            folder = self._hold(self._out, take_over=False)
            if saved_step(self._out) < position.step:
                folder.replace_metrics(self._metrics.encode())
                session.save_checkpoint(folder)
                print(f"Saved step {position.step:,} in {escaped(self._out)}.", flush=True)

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            folder.close()

    def _take_folder(self) -> None:
        if self._out is not None and self._job.rank == 0:
            self._hold(self._out, take_over=True).replace_metrics(self._metrics.encode())
        else:
            self.close()

    def _hold(self, out: Path, *, take_over: bool) -> RunFolder:
        if self._folder is None or not self._folder.is_held:
            self.close()
            self._folder = RunFolder(out, job=self._job.id, take_over=take_over)
            if self._session.config.overwrite and not self._folder.was_ours:
                self._folder.clear()
        return self._folder
