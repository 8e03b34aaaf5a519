"""`gradwire train --elastic`: the run in an ElasticJob, where rank 0's duties can pass on."""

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
from gradwire.train import checkpoint, output, records, resuming
from gradwire.train.config import Config, resumed
from gradwire.train.course import Place
from gradwire.train.output import RunFolder
from gradwire.train.progress import for_rank
from gradwire.train.session import Session
from gradwire.train.tally import Tally
from gradwire.world.job import find_elastic_job


def train(flags: Mapping[str, Any]) -> None:
    """Each rank reads its own folder. A new job begins from the furthest checkpoint."""
    config = Config(**flags)
    job = gradwire.ElasticJob(min_ranks=config.min_workers or 1, silence=config.silence or SILENCE)
    saved = resuming.find_own(config)
    config = resumed(flags, saved.run["config"]) if saved else config
    config.check_workers(find_elastic_job().size)
    if config.tensorboard:
        records.tensorboard_writer()
    session = Session(config, saved, job.device)
    del saved
    session.make_trainer()
    session.trainer.feed.seek(session.place.epoch, session.place.batch)
    job.settings |= {**session.settings(), "the recipe": asdict(session.recipe)}
    job.report = partial(print, flush=True)
    with closing(Duties(job, session)) as duties:
        try:
            job.run(duties.carry_on, session.trainer.feed, run=duties)
        except (PeerError, WorkerError):
            duties.save_last_step()
            raise


class Duties:
    """What every rank keeps so that it can become rank 0: the run's place, and its metrics."""

    def __init__(self, job: "gradwire.ElasticJob", session: Session) -> None:
        self._job, self._session, self._out = job, session, session.config.out
        self._folder: RunFolder | None = None
        own = output.read_metrics(self._out) if self._out and session.resumed else b""
        self._metrics = own[: session.place.metrics_bytes].decode(errors="replace")
        #: This rank's part of the epoch's totals, since the ranks last pooled them.
        self.tally = Tally()
        #: Whether the job has begun to train, and whether this rank has taken part.
        self.begun = self._took_part = False
        #: Whether rank 0 has a folder that lacks a checkpoint of its own.
        self.save_soon = False

    def state_dict(self) -> dict[str, Any]:
        place = self._session.place
        totals = Tally.of(filter(None, (place.totals, self.tally.totals()))).totals()
        return {
            "place": vars(place) | {"totals": totals},
            "metrics": self._metrics,
            "begun": self.begun,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The other ranks' losses since the last reading are gone, but their samples were used."""
        place, feed = Place(**state["place"]), self._session.trainer.feed
        assert place.totals is not None
        place.totals["samples"] = min(place.batch * feed.batch_size, len(feed.dataset))
        self._session.place, self._metrics, self.begun = place, state["metrics"], state["begun"]
        self.tally = Tally()

    def share_metrics(self) -> None:
        """Give all ranks the lines that rank 0 has written. This is a collective call."""
        if self._out is not None:
            start = len(self._metrics.encode())
            new = output.read_metrics(self._out, start) if self._folder else b""
            self._metrics += team.gather(new.decode(errors="replace"))[0]

    def carry_on(self) -> None:
        job, session = self._job, self._session
        team.share_cores()
        with closing(for_rank(job.rank)) as progress:
            with team.together():
                self._take_folder()
            self.save_soon = team.gather(self._folder is not None and not self._folder.saved)[0]
            if not self.begun:
                session.introduce(progress)
            elif not self._took_part:
                step = session.place.step
                print(f"Joined after step {step:,}, as rank {job.rank} of {job.size}.", flush=True)
            self._took_part = True
            session.conduct(progress, self._folder, [], self)

    def save_last_step(self) -> None:
        """For a rank that stops. Where the folder is shared, the others may be further on."""
        session, place = self._session, self._session.place
        if self._out is None or not self._took_part or output.is_finished(self._out):
            return
        if not all(math.isfinite(param.detach().sum()) for param in session.model.parameters()):
            return
        with suppress(GradwireError):
            folder = self._hold(self._out, take_over=False)
            if resuming.saved_step(self._out) < place.step:
                folder.replace_metrics(self._metrics.encode())
                place.metrics_bytes = folder.metrics_bytes()
                run = {**session.identity([]), "place": asdict(place)}
                content = checkpoint.encode(run, session.model, session.trainer.optimizer)
                folder.save_checkpoint(content)
                print(f"Saved step {place.step:,} in {escaped(self._out)}.", flush=True)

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
