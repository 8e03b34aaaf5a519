"""Rows under a header: CSV in any dialect, and tables that a notebook or a tool printed."""

import re
from dataclasses import dataclass

from gradwire.doctor.reading import names
from gradwire.doctor.reading.lines import Field, LineRecord, has_bar
from gradwire.doctor.reading.names import QUALITY, RATES, Name

# Tried in this order. The last two are columns that are lined up with spaces.
_CELLS = [
    *(re.compile(rf'(?:^|(?<={s}))( *"[^"]*" *|[^{s}]*)') for s in (r"\t", ";", ",", r"\|")),
    re.compile(r"(\S+(?: \S+)*)"),
    re.compile(r"((?i:(?:train|valid|val|test|eval)\w* (?=loss|acc))?\S+)"),
]
_VALUE = re.compile(
    r"""[\s"'=]*(?:tensor\()?([-+]?(?:(?:\d+(?:[., ]\d+)*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf))"""
    r"""\.?\)? ?(%|[gm]i?b?|s|/\d+)?[\s"']*$""",
    re.I,
)
_BLANK = re.compile(r"""[\s"']*(?:no log|n/?a|none|null|#n/a|-+|)[\s"']*$""", re.I)
_HAS_VALUE = re.compile(
    r'[:=] *[-\d]|(?<![\w@:.-])-?\d+\.\d|(?:^|[\t;,|])[ "]*\d+\b|\b(?:nan|inf)\b'
    r"|^(?!.*[\t;,|]).*(?<!top) \d+(?: |$)",
    re.I,
)
_CODE = re.compile(
    r"\w ?[-+]?= ?\w|\w\.\w+\(|\w\(\"|^\s*[-+] "
    r"|^\W*(?:import|from|def|return|for|if) |^\s*\w+: \w+\s*$"
)
# A name with a colon opens a block of settings.
_LONE_TITLE = re.compile(r"""\s*["']?[\w/@.%()-]+["']?\s*""")
_NAME_COLUMNS = ("tag", "name", "metric", "key", "variable")
_MOST_MISSES = 200
_PHASE_COLUMNS = ("phase", "mode", "split", "stage", "set", "subset", "dataset")
# Detectors' tables: the parts of the loss, other columns, and the bar that may follow a header.
_LOSS_PARTS = frozenset({"box", "obj", "cls", "seg", "dfl", "giou", "total"})
_UNREAD = frozenset({"class", "images", "instances", "labels", "targets", "p", "r", "size"})
_BAR_AFTER = re.compile(r":? +\d+%(?:\|| [^\w\s]|\s*\xe2).*")


@dataclass(frozen=True)
class _Header:
    """A table's first line: the pattern that splits it, and each column's title and meaning."""

    cells: re.Pattern[str]
    titles: list[str]
    names: list[Name | None]

    @property
    def by_class(self) -> bool:
        """Whether it has a row for each class, of which only the row "all" is the run's score."""
        return self.titles[0] in ("class", "classes") and self.cells in _CELLS[-2:]


class Tables:
    """Reads rows under the last few headers. `title` names a column that is only called "Value"."""

    def __init__(self, title: str) -> None:
        self._title = _column(re.sub(r".*tag-|\.\w+$", "", title))
        self._headers: list[_Header] = []
        #: How many lines have not fitted the newest header, while it has had no row.
        self._misses: int | None = None

    def __bool__(self) -> bool:
        return bool(self._headers)

    def learn(self, line: str) -> bool:
        """Whether `line` is a header."""
        line = names.plain_overlaps(_BAR_AFTER.sub("", line))
        # Source code and settings, which logs quote, name a loss too.
        if len(line) > 20_000 or _CODE.search(line) or _HAS_VALUE.search(line):
            return False
        found = []
        for cells in _CELLS:
            titles = [cell.strip(" \"'#").lower() for cell in cells.findall(line)]
            parts = _LOSS_PARTS if len(_LOSS_PARTS.intersection(titles)) > 1 else frozenset()
            known = [_column(f"{title}_loss" if title in parts else title) for title in titles]
            if "value" in titles and not set(titles) & set(_NAME_COLUMNS):
                known[titles.index("value")] = self._title
            quantities = [name.quantity for name in known if name and name.quantity != "score"]
            long = "value" in titles and set(titles) & set(_NAME_COLUMNS)
            readings = long or set(quantities) & {*QUALITY, *RATES}
            # A sentence can hold such words too, but few of them.
            spaced = cells in _CELLS[-2:]
            dense = 3 * len(quantities) >= len(set(titles) - _UNREAD) or not spaced
            if readings and dense and (len(titles) > 1 or _LONE_TITLE.fullmatch(line)):
                found.append((len(quantities), _Header(cells, titles, _placed(known))))
        if found:
            new = max(found, key=lambda pair: pair[0])[1]
            known_before = new in self._headers
            self._headers = [new, *(old for old in self._headers if old != new)][:4]
            self._misses = None if known_before else 0
        return bool(found)

    def row(self, line: str) -> LineRecord | None:
        """The record in `line`, if it fits a header."""
        for header in self._headers:
            if record := _row(header, line):
                self._misses = None if header is self._headers[0] else self._misses
                return record
        if self._misses is not None:
            self._misses += 1
            if self._misses > _MOST_MISSES:
                # No table follows it, so it was not a header.
                self._headers, self._misses = self._headers[1:], None
        return None


def _column(title: str) -> Name | None:
    name = names.name_of(title)
    if name and name.quantity in QUALITY and "%" in title:
        return name._replace(label=f"{name.label}%")
    return name


def _placed(columns: list[Name | None]) -> list[Name | None]:
    """Beside a training loss and a validation loss, a plain accuracy is validation's."""
    have = {(name.phase, name.quantity) for name in columns if name}
    if not {("train", "loss"), ("val", "loss")} <= have or ("val", "accuracy") in have:
        return columns
    scores = ("accuracy", "error")
    return [
        n._replace(phase=n.phase or "val") if n and n.quantity in scores else n for n in columns
    ]


def _row(header: _Header, line: str) -> LineRecord | None:
    spaced = header.cells in _CELLS[-2:]
    cells = list(
        (_CELLS[-1] if spaced else header.cells).finditer(line.replace("No log", "No_log"))
    )
    if header.by_class:
        if len(cells) < 3 or cells[0][1] != "all":
            return None
        # The scores come last, and a count before them may be missing.
        cells = (cells[:1] * len(header.titles) + cells)[-len(header.titles) :]
    if len(header.titles) == 1 and not _VALUE.match(line):
        return None
    # Spreadsheets drop and add empty cells at the end, and a progress bar may follow a row.
    if len(cells) < (len(header.titles) if spaced else min(2, len(header.titles))):
        return None
    texts = dict(zip(header.titles, (cell[1].strip(" \"'") for cell in cells), strict=False))
    phase = names.phase_of(" ".join(texts.get(column, "") for column in _PHASE_COLUMNS))
    phase = "val" if header.by_class else phase
    tagged = next((_column(texts[column]) for column in _NAME_COLUMNS if column in texts), None)
    fields = []
    for title, name, cell in zip(header.titles, header.names, cells, strict=False):
        name = name or (tagged if title == "value" else None)
        if name is None:
            continue
        if value := _VALUE.match(line, *cell.span(1)):
            if value[2] == "%" and not name.label.endswith("%"):
                name = name._replace(label=f"{name.label}%")
            if name.quantity == "memory" and (value[2] or "m")[0] in "gG":
                name = name._replace(scale=2.0**30)
            fields.append(Field(name._replace(phase=name.phase or phase), *value.span(1)))
        elif name.quantity in (*QUALITY, "epoch", "step") and not _BLANK.match(
            cell[1].replace("_", " ")
        ):
            return None
    return LineRecord(fields, style="running row" if has_bar(line) else "row") if fields else None
