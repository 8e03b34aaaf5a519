"""What a folder of `gradwire train` says beside its metrics. `findings.json` is defined here."""

import io
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradwire import inputs
from gradwire.errors import UsageError, escaped
from gradwire.findings import Finding
from gradwire.health.breakdown import KEY, Breakdown

FINDINGS = "findings.json"
_FINDINGS_VERSION, _RUN_VERSION = 1, 2
_FIELDS = ("code", "severity", "evidence", "advice")
_FACTS = ("workers", "classes", "majority_share")
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class LiveRecord:
    """The content of `findings.json`: what only the running job knew."""

    #: Any of `workers`, `classes` and `majority_share`.
    stated: dict[str, float]
    #: Each live finding, with the step by which it was made.
    findings: tuple[tuple[int, Finding], ...] = ()

    def encode(self) -> bytes:
        findings = [
            {"step": step, **{name: getattr(found, name) for name in _FIELDS}}
            for step, found in self.findings
        ]
        document = {"version": _FINDINGS_VERSION, **self.stated, "findings": findings}
        return (json.dumps(document, indent=2) + "\n").encode()


def read(folder: Path, metrics: bytes = b"") -> LiveRecord:
    """Read a run's folder. An unfinished run has no summary, and an old one no `findings.json`."""
    _check_version(folder, _object(metrics[:4096].partition(b"\n")[0]), _RUN_VERSION)
    summary, live = (_document(folder / name) for name in ("summary.json", FINDINGS))
    known = (summary or {}) | (live or {})
    stated = {
        name: known[name]
        for name in _FACTS
        if isinstance(known.get(name), int | float) and 0 < known[name] < 1e9
    }
    if live is None:
        return LiveRecord(stated)
    _check_version(folder, live, _FINDINGS_VERSION)
    entries = live.get("findings")
    if not isinstance(entries, list) or not all(map(_is_finding, entries)):
        raise UsageError(f"{escaped(folder / FINDINGS)} is damaged. Copy it again, or remove it.")
    return LiveRecord(stated, tuple((e["step"], Finding(*map(e.get, _FIELDS))) for e in entries))


def take_breakdown(metrics: bytes) -> tuple[bytes, Breakdown | None]:
    """The metrics without their breakdowns, whose numbers are no readings, and the last of those.

    A breakdown is the last field of its line. A kill may have cut the last line short.
    """
    key = f', "{KEY}": '.encode()
    if not metrics.startswith(b'{"version"') or key not in metrics:
        return metrics, None
    rest, last = io.BytesIO(), b""
    for line in io.BytesIO(metrics):
        start, found, stored = line.partition(key)
        rest.write(start + b"}\n" * bool(found))
        last = stored.rstrip()[:-1] if stored.rstrip().endswith(b"}}") else last
    with suppress(ValueError):
        return rest.getvalue(), Breakdown.from_json(_object(last))
    return rest.getvalue(), None


def _is_finding(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("step"), int)
        and all(isinstance(entry.get(name), str) for name in _FIELDS)
        and entry["severity"] in ("error", "warning", "note")
        and entry["code"].isidentifier()
    )


def _check_version(folder: Path, document: dict[str, Any], newest: int) -> None:
    if isinstance(version := document.get("version"), int) and version > newest:
        raise UsageError(
            f"A later gradwire wrote {escaped(folder)} (version {version}). Upgrade gradwire."
        )


def _document(path: Path) -> dict[str, Any] | None:
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        return _object(file.read(_MOST_BYTES))


def _object(content: bytes) -> dict[str, Any]:
    try:
        document = json.loads("".join(inputs.decode([content])))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
