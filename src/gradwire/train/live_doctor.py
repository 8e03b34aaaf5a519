"""Runs the doctor's rules on a run as it goes, and gives the verdict at its end."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from gradwire.doctor import diagnosis, terminal
from gradwire.doctor.diagnosis import Diagnosis
from gradwire.doctor.reading import assembly
from gradwire.doctor.reading.run_folder import LiveRecord, take_breakdown
from gradwire.doctor.reading.sources import Log
from gradwire.findings import Finding
from gradwire.train.folder import RunFolder
from gradwire.train.metrics import to_json

# The run trains at least this many times as long as the last diagnosis took before the next.
_PATIENCE_AT_EPOCH, _PATIENCE = 30, 500


class LiveDoctor(logging.Handler):
    """On rank 0: diagnoses the metrics so far, prints new findings, and stores the `live` checks'.

    It also prints gradwire's log messages. `stated` has the numbers of workers and classes, and
    `step` is where the run starts or resumes.
    """

    def __init__(
        self,
        say: Callable[[str], None],
        live: Callable[[], Iterable[Finding]],
        stated: dict[str, float],
        folder: RunFolder | None,
        step: int,
    ) -> None:
        super().__init__()
        self._say, self._live, self._folder, self._step = say, live, folder, step
        self._text = bytearray(take_breakdown(folder.metrics() if folder else b"")[0])
        # The steps after the checkpoint are made again, so what was found in them is taken back.
        earlier = folder.live_record().findings if folder and step else ()
        self._record = LiveRecord(stated, tuple(each for each in earlier if each[0] <= step))
        self._stored: LiveRecord | None = None
        self._said: set[str] = set()
        self._examined_at, self._cost = time.perf_counter(), 0.0

    def __enter__(self) -> Self:
        logging.getLogger("gradwire").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("gradwire").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def add(self, record: Mapping[str, Any]) -> None:
        """Take in a line of the metrics, and say what is newly wrong."""
        self._text += take_breakdown(to_json(record).encode())[0]
        self._step = record["step"]
        self._store(self._live())
        patience = _PATIENCE_AT_EPOCH if record["kind"] == "epoch" else _PATIENCE
        least = 0.0 if record["kind"] == "epoch" else 0.02
        if time.perf_counter() - self._examined_at > patience * max(self._cost, least):
            self._examine()

    def conclude(self, *failures: Finding) -> None:
        """Give the verdict that `gradwire doctor` gives for the folder. `failures` end the run."""
        self._store([*self._live(), *failures])
        if found := self._examine():
            self._say(terminal.printable(f"Verdict. {terminal.verdict(found)}"))

    def _store(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            # The live checks have shown it themselves.
            self._said.add(found.code)
            if all(found.code != known.code for _, known in self._record.findings):
                longer = (*self._record.findings, (self._step, found))
                self._record = replace(self._record, findings=longer)
        if self._folder is not None and self._record is not self._stored:
            self._folder.save_live_record(self._record)
            self._stored = self._record

    def _examine(self) -> Diagnosis | None:
        started, record = time.perf_counter(), self._record
        findings = tuple(found for _, found in record.findings)
        runs = assembly.read(Log("metrics", bytes(self._text), "", record.stated, findings))
        found = diagnosis.diagnose(runs[-1]) if runs else None
        for finding in found.findings if found else ():
            if finding.severity != "note" and finding.code not in self._said:
                self._said.add(finding.code)
                self._say(str(finding))
        self._examined_at = time.perf_counter()
        self._cost = self._examined_at - started
        return found
