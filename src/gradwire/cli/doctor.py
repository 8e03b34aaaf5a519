"""`gradwire doctor` and `gradwire compare`: what logs say about their runs."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gradwire.cli.common import Subparsers, help_text
from gradwire.errors import UsageError, escaped
from gradwire.files import writing

_LOGS = "a log, - for standard input, a CSV, JSON or event file, or a run's folder"
#: The command itself failed. 1 would say that the run is not healthy.
_FAILED_STATUS = 4


def add_parser(subparsers: Subparsers) -> None:
    doctor = subparsers.add_parser(
        "doctor",
        help="say why a run does not learn, from its log",
        **help_text(
            "Read training logs in nearly any format, and report each fault with its evidence, its "
            "likely causes and what to try.",
            [
                ("One run, with a page of its curves", "gradwire doctor train.log --html a.html"),
                ("A log from a pipe", "kubectl logs trainer | gradwire doctor -"),
            ],
            "Exit status: 0 if no fault is found, 1 if one is, 2 if nothing can be read, "
            "4 if the doctor itself fails.",
        ),
    )
    doctor.set_defaults(run=partial(_guarded, _doctor))
    doctor.add_argument("paths", nargs="+", metavar="PATH", help=_LOGS)
    doctor.add_argument(
        "--one-job",
        action="store_true",
        help="judge all files together, one for each rank (default: where their names say so)",
    )
    doctor.add_argument(
        "--majority-share",
        type=float,
        metavar="X",
        help="the share of the most frequent class in the validation set, as in 0.9",
    )

    compare = subparsers.add_parser(
        "compare",
        help="compare the speed, memory, energy and quality of two runs",
        **help_text(
            "Compare run B with run A. Ratios are B over A.",
            [("What did three more workers buy?", "gradwire compare a.log b.log --workers 1,4")],
            "Exit status: 0, or 1 if more workers bought little, 2 if a log cannot be read, "
            "4 if the command itself fails.",
        ),
    )
    compare.set_defaults(run=partial(_guarded, _compare))
    compare.add_argument("a", metavar="A", help=_LOGS)
    compare.add_argument("b", metavar="B", nargs="?", help="leave it out if A holds both runs")
    compare.add_argument("--workers", metavar="N,N", help="of A and B, if the logs do not show it")

    for add in (doctor.add_argument, compare.add_argument):
        add("--classes", type=int, metavar="N", help="the number of classes (default: inferred)")
        add("--json", action="store_true", help="print JSON")
        add("--html", type=Path, metavar="FILE", help="also write a page with the curves")


def _guarded(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    try:
        return command(args)
    except (UsageError, BrokenPipeError):
        raise
    except MemoryError:
        problem = (
            "Memory ran out. A log takes up to twice its size plus 200 MB. "
            "Give a part of it, as in: tail -c 20M FILE | gradwire doctor -"
        )
    except Exception as error:
        problem = f"The logs were not judged, because of {type(error).__name__}: {escaped(error)}"
    print(f"gradwire: error: {problem}", file=sys.stderr)
    return _FAILED_STATUS


def _doctor(args: argparse.Namespace) -> int:
    from gradwire.doctor import diagnosis, page, terminal

    _check_page(args.html, args.paths)
    found = diagnosis.examine(
        args.paths, args.classes, majority_share=args.majority_share, one_job=args.one_job
    )
    status = diagnosis.exit_status(found)
    if args.json:
        print(json.dumps({"runs": list(map(diagnosis.as_json, found))}, indent=2))
    if status == 2:
        raise UsageError(terminal.problems(found))
    if not args.json:
        print(terminal.report(found, sys.stdout.encoding))
    if args.html:
        _write(args.html, page.report(found))
    return status


def _compare(args: argparse.Namespace) -> int:
    from gradwire.doctor import comparison, page, terminal

    paths = [args.a] if args.b is None else [args.a, args.b]
    workers = args.workers.split(",") if args.workers else []
    if workers and not (len(workers) == 2 and all(n.isdecimal() and int(n) for n in workers)):
        raise UsageError(f"--workers cannot be {args.workers!r}. Give A's and B's, as in 1,8.")
    _check_page(args.html, paths)
    compared = comparison.compare(paths, list(map(int, workers)), args.classes)
    if args.json:
        print(json.dumps(comparison.as_json(compared), indent=2))
    else:
        print(terminal.comparison(compared, sys.stdout.encoding))
    if args.html:
        _write(args.html, page.comparison(compared))
    return int(bool(compared.findings))


def _check_page(page: Path | None, logs: Sequence[str]) -> None:
    if page is None:
        return
    if os.path.isdir(page) or not os.access(page.parent, os.W_OK):
        raise UsageError(f"Cannot write {page}. Name a file in a folder that you can write to.")
    # `--html a.log b.log`, with the page's name forgotten, must not cost a log.
    if os.path.isfile(page) and page.stat().st_size:
        given = any(os.path.exists(log) and page.samefile(log) for log in logs)
        if given or page.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--html would overwrite {page}. Name a file that ends in .html.")


def _write(path: Path, content: str) -> None:
    with writing(path, kind=UsageError):
        path.write_text(content, encoding="utf-8")
