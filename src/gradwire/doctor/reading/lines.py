"""The general reader: which numbers of a line are which quantities.

A line is one record, unless its line breaks were lost: then a name that repeats starts the next.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire.doctor.reading import formats, names
from gradwire.doctor.reading.names import COUNTERS, QUALITY, RATES, SETTINGS, Name


class Field(NamedTuple):
    """A number at `line[start:end]`. An event has no number, and is empty."""

    name: Name
    start: int
    end: int
    #: Whether the next field is this one's denominator, as in `Accuracy: 9800/10000`.
    divided: bool = False


@dataclass
class LineRecord:
    """The fields of one record, as places in its line."""

    fields: list[Field] = field(default_factory=list)
    #: Where the text of its last reading starts and ends.
    tail: tuple[int, int] = (0, 0)
    #: "bar" for a progress bar, which repeats stale values, and "prose" for a sentence.
    style: str = ""
    subject: str = ""


_NUMBER = re.compile(
    r"(?:(?<![\w.@])(?<![a-z]-)(?<!top )|(?<=epoch)|(?<=step)|(?<=iter)|(?<=rank)|(?<=worker))"
    r"(?:(?<![\d-])[-+])?(?:(?:\d+(?:,\d+(?![.\d]*,\d+\.))*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
    r"|(?:nan|inf(?:inity)?)(?=ms|\b))",
    re.I,
)
_AVERAGE = re.compile(rf"%? ?\( *(?:avg:? *)?({formats.NUMBER})%?\)")
_BLOB = re.compile(r"\d{40,}|[\w.]{120,}|\s{200,}")
_COUNTS = re.compile(r" ?%? ?\(\d+/\d+\)")
_TOTAL = re.compile(r"\]? ?(?:/|of) ?\[? *(\d+)\b")
_DEFERRED = re.compile(r"(.*) (?:at|after|for|on|in|of|@) (?:the )?\w+\W*$", re.I | re.S)
_PHASE_FIELD = re.compile(r"\b(?:phase|mode|split|stage|kind|prefix|type)\W{1,4}(\w+)", re.I)
_PROSE = re.compile(r"\b(?:I|[Mm]y|[Ww]e|but|why|[Ii]t|this|that|about|around|stays|gets?|only)\b")
_ASIDE = re.compile(r"best|restor|sav(?:ed|ing)|checkpoint|load|resum", re.I)
_SETTINGS_LINE = re.compile(
    r"Namespace\(|\w(?:Arguments|Config)\("
    r"|(?i:\b(?:args|arguments|config(?:uration)?|cfg|h(?:yper)?param\w*|options|opts?)\W{0,2}[:={])"
)
_BAR = re.compile(r"\d%(?:\|| \xe2[\x94\x95])")
_TRAINING_BAR = re.compile(r"(?i)train|epoch|step|iter|batch|^[^a-z]*$")
# A bar that does not know its total has no percentage.
_ANY_BAR = re.compile(rf"{_BAR.pattern}|\d ?[a-z]* \[\d+:[\d:]+, ")
_DATA_BAR = re.compile(r"(?i:data ?set|split|load|tokeni|cach)| examples/s\]|B/s\]")
_ONE_CLASS = re.compile(r"(?i)\b(?:class|category)[ :#]{1,2}\d+\b")
_BOXED = re.compile(rf"^(\s*\|\s*[\w/ ]+?\s*)\|(?=\s*{formats.NUMBER}\s*\|\s*$)")
# As in `Memory (MB): gpu0=2425` and `Usage (W, J): dev_0=84.7,3587.4`.
_UNITS_FIRST = re.compile(r"\((\w{1,3}(?:, ?\w{1,3})*)\): (?:\w+=)?([\d.]+(?:,[\d.]+)*)")
_BRACKETED_NAME = re.compile(r" [(\[]([a-z_ ]{1,20})[ :=]\d")
_CLASS_COUNTS = re.compile(
    r"(?i)(?:class|label)e?s?[ _](?:distribution|counts?|balance|shares|frequenc\w+)"
    r"[^{\[]{0,30}[{\[]([^{}\[\]]+)[}\]]"
)
_COUNT = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?=\)?%?\s*(?:,|$)| +\d)")
_ONCE = frozenset({*COUNTERS, "worker", "launcher_rank", "hours"})
_LONGEST_RECORD = 1000
_IDIOM_NAMES = {
    "test_percent": Name("accuracy", "accuracy%", "test"),
    "val_map": Name("map", "ap", "val"),
    "rounded_map": Name("map", "average precision", "val", 1),
}


def without_blobs(line: str) -> str:
    """The line with very long words blanked out, since patterns take quadratic time on them."""
    return _BLOB.sub(lambda blob: "|" * len(blob[0]), line)


def read(line: str) -> list[LineRecord]:
    """The records of a line that has been decoded a character a byte."""
    if counts := _CLASS_COUNTS.search(line):
        found = _COUNT.finditer(line, *counts.span(1))
        if len(sizes := [Field(Name("class_size"), *count.span()) for count in found]) > 1:
            return [LineRecord(sizes)]
    placed, rest = _placed(_BOXED.sub(r"\1:", names.plain_overlaps(line)))
    reader = _LineReader(rest)
    numbers = [number.span() for number in _NUMBER.finditer(rest)]
    items: list[Field | tuple[int, int]] = [*numbers, *placed]
    for item in sorted(items, key=lambda item: item[1] if isinstance(item, Field) else item[0]):
        if isinstance(item, Field):
            reader.place(item)
        else:
            reader.number(*item)
    records = [record for record in reader.records if record.fields]
    if (settings := _SETTINGS_LINE.search(line)) and len(records) < 3:
        for record in records:
            record.fields = [
                f
                for f in record.fields
                if f.start < settings.start() or f.name.quantity in SETTINGS
            ]
        records = [record for record in records if record.fields]
    if len(records) == 1:
        records = _alone(records[0], line, rest)
    for record in records:
        record.subject = record.subject if len(records) == 1 else names.UNKNOWN_SUBJECT
        record.style = record.style or ("bar" if has_bar(line) else "")
    marks = [kind for kind, pattern in formats.MARKS.items() if pattern.search(line)]
    return [*records, LineRecord([Field(Name(marks[0]), 0, 0)])] if marks else records


def has_bar(line: str) -> bool:
    return _BAR.search(line) is not None


def _is_other_work(title: str, line: str) -> bool:
    """Whether a bar with this title shows something other than training."""
    return not _TRAINING_BAR.search(title) or _DATA_BAR.search(line) is not None


def _placed(line: str) -> tuple[list[Field], str]:
    """The fields that the tables of `formats` find, and the line without them."""
    found: list[Field] = []

    def take(match: re.Match[str]) -> str:
        for group, text in match.groupdict().items():
            if text is not None:
                quantity = group.rstrip("_")
                name = _IDIOM_NAMES.get(quantity) or Name(quantity, quantity)
                found.append(Field(name, *match.span(group)))
        return "|".ljust(len(match[0]))

    def take_by_unit(match: re.Match[str]) -> str:
        fields, values = [], re.finditer("[^,]+", match[2])
        for unit, value in zip(match[1].split(","), values, strict=False):
            name = names.measured_in(unit, match.string[max(0, match.start() - 40) : match.start()])
            if name and re.fullmatch(formats.NUMBER, value[0]):
                at = match.start(2)
                fields.append(Field(name, at + value.start(), at + value.end()))
        found.extend(fields)
        return "|".ljust(len(match[0])) if fields else match[0]

    line = _UNITS_FIRST.sub(take_by_unit, line)
    for pattern in (*formats.PREFIXES, *formats.IDIOMS):
        line = pattern.sub(take, line)
    return found, line


def _alone(record: LineRecord, line: str, rest: str) -> list[LineRecord]:
    """Apply the rules for a line that is a single record. `rest` is it without its prefixes."""
    quantities = {field.name.quantity for field in record.fields}
    if quantities <= {*COUNTERS, "hours", "minutes", "seconds"} and _ASIDE.search(line):
        # The epoch of the best checkpoint is not where the run is.
        return []
    if first := next((f for f in record.fields if f.name.quantity in QUALITY), None):
        if _ONE_CLASS.search(rest, 0, first.start):
            return []
        record.subject = names.subject_of(rest[: first.start])
    elif (bar := _ANY_BAR.search(line)) and _is_other_work(rest[: bar.start()], line):
        # The bar of a download or of tokenising does not time the run. A message may follow it.
        end = line.find("]", bar.end()) % (len(line) + 1)
        record.fields = [field for field in record.fields if field.start > end]
        if not record.fields:
            return []
    elif timed := next((f for f in record.fields if f.name.quantity == "time"), None):
        record.subject = names.subject_of(rest[: timed.start])
    if len(_PROSE.findall(line.replace("it/s", "").replace("s/it", ""))) > 1:
        record.style = "prose"
    if (stated := _PHASE_FIELD.search(line)) and (phase := names.phase_of(stated[1])):
        record.fields = [
            f._replace(name=f.name._replace(phase=f.name.phase or phase)) for f in record.fields
        ]
    return [record]


class _LineReader:
    """Walks the numbers of a line from left to right."""

    def __init__(self, line: str) -> None:
        self._line, self._phase = line, ""
        self._joined = len(line) > _LONGEST_RECORD
        self.records = [LineRecord()]
        self._seen: dict[tuple[str, ...], str] = {}
        self._done = 0
        self._heading = self._unused = ""
        self._deferred: Name | None = None

    def place(self, placed: Field) -> None:
        self._heading = names.phase_of(self._line[self._done : placed.start])
        self._add(placed)
        self._done = max(self._done, placed.start - 1)

    def number(self, start: int, end: int) -> None:
        if start < self._done:
            return
        line, since = self._line, self._done
        before = line[since:start]
        name, self._heading = names.name_of(before), names.phase_of(before) or self._unused
        self._unused = ""
        if not before.strip(" :=])") and self._deferred:
            name = self._deferred
        self._deferred, self._done = None, end
        if _BAR.match(line, end - 1):
            name = None  # How far a bar has come is not a reading of its title.
        whole = line[start:end].replace(",", "").isdigit()
        count = len(self.records[-1].fields), len(self.records)
        if name and name.quantity in QUALITY:
            self._quality(name, start, end, before)
        elif name and name.quantity in (*COUNTERS, "worker"):
            measured = re.match(r"%|m?s\b", line[end : end + 3])
            # fairseq's `update` is a fraction of an epoch.
            if (whole or name.label != "update") and not measured:
                self._counter(name, start, end, before)
        elif not self._measure(name, start, end, before) and whole:
            self._bare(start, end, before)
        if count != (len(self.records[-1].fields), len(self.records)):
            self.records[-1].tail = (since, self._done)
        elif self._heading:
            self._phase = self._heading if not name else self._phase
            # As in `Test: [3][7/40]`, where the heading is for the second number's record.
            self._unused = self._heading if line[end : end + 2] == "][" else ""

    def _quality(self, name: Name, start: int, end: int, before: str) -> None:
        line = self._line
        if name.quantity == "score":
            if "." not in line[start:end] or not before.rstrip().endswith(("=", ":")):
                self._phase = self._heading = name.phase
                return self._bare(start, end, "")
            self._heading = ""
        ratio = name.quantity == "accuracy" and line[start:end].isdigit()
        if ratio and (total := _TOTAL.match(line, end)):
            self._add(Field(name, start, end, divided=True))
            self.records[-1].fields.append(Field(Name("denominator"), *total.span(1)))
            self._done = total.end()
            return None
        if line[end : end + 2].lstrip().startswith("%") or "%" in before[-6:]:
            name = name._replace(label=f"{name.label}%")
        if counts := _COUNTS.match(line, end):
            self._done = counts.end()
        elif average := _AVERAGE.match(line, end):
            self._done = average.end()
            training = (name.phase or self._heading or self._phase or "train") == "train"
            # One batch's accuracy, or one batch of a validation, says too little.
            if (name.quantity != "loss" or not training) and "%" not in average[0][2:]:
                start, end = average.span(1)
        return self._add(Field(name, start, end))

    def _counter(self, name: Name, start: int, end: int, before: str) -> None:
        # A line may count steps in two ways.
        if name.quantity != "step" or ("step", "", "") not in self._seen or self._has_reading():
            self._add(Field(name, start, end))
        if total := _TOTAL.match(self._line, end):
            self._done = total.end()
        # As in "Loss at step 100: 2.3".
        if (deferred := _DEFERRED.match(before[-120:])) and (named := names.name_of(deferred[1])):
            self._deferred = named if named.quantity in QUALITY else None

    def _measure(self, name: Name | None, start: int, end: int, before: str) -> bool:
        """Take a rate, a time, a size or a setting, by its name or by its unit."""
        implied, scale, after = names.unit_at(self._line, end)
        if implied and (name is None or name.quantity in (*RATES, "time", "step_time")):
            following = re.match(r" +[\d.]+(?![\d.]| ?[a-z]+/)", self._line[after : after + 40])
            if name is None and following and before.strip()[-1:].isalpha():
                return False  # The unit is the name of the next number.
            name = Name(implied, implied, name.phase if name else "", scale=scale)
            self._done = after
        elif name is None:
            self._done = end if implied else after
            return False
        elif scale and not implied and name.quantity.endswith(("time", "memory", "energy")):
            minutes = name.quantity != "memory" and scale >= 2**20 and name.quantity != "energy"
            name, self._done = name._replace(scale=60.0 if minutes else scale), after
        elif self._line[end : end + 1] in ("k", "K") and name.quantity in RATES:
            name = name._replace(scale=1e3)
        if name.quantity == "majority_share" and self._line[end : end + 2].strip()[:1] == "%":
            name = name._replace(scale=0.01)
        if ("", name.quantity, name.label) not in self._seen or name.quantity == "time":
            self._add(Field(name, start, end))
        if average := _AVERAGE.match(self._line, self._done):
            self._done = average.end()
            if name.quantity.endswith("time"):
                mean = "mean_data_time" if name.quantity == "data_time" else "mean_time"
                self._add(Field(name._replace(quantity=mean), *average.span(1)))
        return True

    def _bare(self, start: int, end: int, before: str) -> None:
        """A whole number with no name: `7/500` counts batches, and one in front may count too."""
        total = _TOTAL.match(self._line, end)
        if (
            total
            and not before.rstrip()[-1:].isalpha()
            and not before.rstrip().endswith(("=", ":"))
        ):
            self._add(Field(Name("batch", "batch"), start, end))
            self._add(Field(Name("batches"), *total.span(1)))
            self._done = total.end()
        elif not self._line[:start].strip(" |[") and self._line[end : end + 1] in ": ]\t":
            self._add(Field(Name("leader", "leader"), start, end))
        elif label := _BRACKETED_NAME.match(self._line, end):
            # Before a worker's label, it cannot be the rank.
            name = names.name_of(label[1])
            if name and name.quantity == "worker":
                self._add(Field(Name("step", "step"), start, end))

    def _has_reading(self) -> bool:
        return self._joined or any(key[1] for key in self._seen)

    def _before(self, new: Field) -> str:
        return self._line[max(0, new.start - 12) : new.start]

    def _add(self, new: Field) -> None:
        name = new.name
        own = name.phase
        if name.quantity in _ONCE:
            key = (name.quantity, "", "")
            # Where lines have run together, a first counter after a result opens the next line.
            first = name.quantity == "step" and not any(k[0] in COUNTERS for k in self._seen)
            opens = (
                self._joined
                and (first or name.quantity == "epoch")
                and "," not in self._before(new)
            )
            repeats = key in self._seen or (opens and any(k[1] in QUALITY for k in self._seen))
        elif name.quantity in QUALITY:
            key = (own or self._heading or self._phase, name.quantity, name.label)
            repeats = self._seen.get(key) == name.qualifier
            if key in self._seen and not repeats:
                name = name._replace(label=f"{name.qualifier} {name.label}", minor=name.minor + 1)
        else:
            key, repeats = ("", name.quantity, name.label), False
        if repeats:
            self.records.append(LineRecord())
            self._seen, self._phase = {}, ""
        self._seen.setdefault(key, name.qualifier)
        self._phase = self._heading or self._phase
        phase = own or self._phase
        if name.quantity not in QUALITY and any(
            k[0] in ("", "train") and k[1] in QUALITY for k in self._seen
        ):
            phase = own  # The time at the end of an epoch's line is not validation's.
        self.records[-1].fields.append(new._replace(name=name._replace(phase=phase)))
