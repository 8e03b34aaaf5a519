"""Undoes what terminals, forums and pasting do to a log.

Lines keep their numbers. A break that is added becomes a carriage return, which parts records but
is not counted; one that is removed becomes a vertical tab, which is counted but parts nothing.
"""

import re
from collections import Counter
from collections.abc import Iterator

from gradwire.doctor.reading import lines
from gradwire.doctor.reading.formats import NUMBER

_CHUNK = 1 << 19
#: Longer lines are cut where their records end, so that the pieces have shapes in common.
LONG = 1 << 14
_SAMPLE = 1 << 12

_ESCAPES = re.compile(rb"(?:\x1b|#033|\\x1b|\\u001b|\xe2\x90\x9b|\^\[)\[[0-9;?]*[A-Za-z]")
_BARE_COLOURS = re.compile(rb"\[(?:\d\d?;)*\d\d?m(?![si])")
_SPELLINGS = {
    b"#011": b"\t",
    b"#015": b"\r",
    b"\\t": b"\t",
    b"\x00": b"",
    b"\v": b" ",
    b"\f": b" ",
    b"&gt;": b">",
    b"&lt;": b"<",
    b"&quot;": b'"',
    b"&#39;": b"'",
    b"&nbsp;": b" ",
    b"\\_": b"_",
}
_WIDE_SPELLINGS = {
    text.encode(): plain
    for texts, plain in (
        ("\u00a0\u202f\u2009\u3000", b" "),
        ("\u2212\u2013\u2014", b"-"),
        ("\u201c\u201d\u2018\u2019", b'"'),
        ("\ufeff\u200b", b""),
        *((chr(0xFEE0 + ord(sign)), sign.encode()) for sign in "0123456789.,:()"),
        ("\u2502\u2503", b"|"),
    )
    for text in texts
}
_OPEN_END = re.compile(rb"[:=] *\n(?=\s*(?:([-+]?\d+\.\d|nan)|[A-Za-z]))")
_HEADING = re.compile(rb"(?i)(?:\n\W*|\] )(?:test|valid|eval)\w*(?: \w+)?$")
_IDENTIFIER = re.compile(
    rb"([ =\"'\t])(?:(?![-\d.]++(?:e[-+]?\d++)?(?![\w-]))[0-9a-f-]{8,80}+(?!\w)"
    rb"|[\w/-]{1,200}+\.[a-z][a-z\d]{2}\b(?![ =:]*+[\d.]))"
)
_INNER_FEED = re.compile(rb"\n[^\S\n]*+\S")
_NEXT_OBJECT = re.compile(rb"\},? *\{")
_SPREAD_OBJECT = re.compile(rb"\{\s*\n[^{}]{1,20000}\}")


def chunks(text: bytes) -> Iterator[bytes]:
    """Clean pieces of `text`, in order. Each ends in a line feed or a carriage return."""
    only_returns = not _INNER_FEED.search(text)
    start = 0
    while start < len(text):
        end = _end_of_chunk(text, start)
        chunk = text[start:end].replace(b"\r\n", b"\n")
        chunk = _cut_long_lines(_clean(chunk.replace(b"\r", b"\n") if only_returns else chunk))
        yield chunk if chunk.endswith((b"\n", b"\r")) else chunk + b"\r"
        start = end


def without_identifiers(chunk: bytes) -> bytes:
    """The chunk with hashes and file names blanked, which would give each line its own shape."""
    return _IDENTIFIER.sub(rb"\1?", chunk)


def _end_of_chunk(text: bytes, start: int) -> int:
    least, most = start + _CHUNK // 2, start + _CHUNK
    if most >= len(text):
        return len(text)
    for ending in (b"},\n", b"},\r\n", b"\n", b"\r"):
        if (found := text.rfind(ending, least, most)) >= 0:
            return found + len(ending)
    window = max(least, most - 4 * _SAMPLE)
    endings = _record_ends(text[window : window + _SAMPLE])
    ends = [match.end() for match in endings.finditer(text, window, most)] if endings else []
    # The last match may stop in the middle of a number.
    return ends[-2] if len(ends) > 1 else max(text.rfind(b" ", least, most), least) + 1


def _clean(text: bytes) -> bytes:
    if any(mark in text for mark in (b"\x1b", b"#033", b"\\", b"\xe2\x90\x9b", b"^[")):
        text = _ESCAPES.sub(b"", text)
    if b"[0m" in text:
        text = _BARE_COLOURS.sub(b"", text)
    for odd, plain in (_SPELLINGS if text.isascii() else _SPELLINGS | _WIDE_SPELLINGS).items():
        if odd[:1] in text and odd[:2] in text:
            text = text.replace(odd, plain)
    if b"\\" in text:
        # Output that was printed as a string, or copied from a notebook's file.
        text = text.replace(b"\\n", b"\r").replace(b"\\r", b"\r").replace(b"\\b", b"\b")
    if b"\b" in text:
        text = re.sub(rb"\x08+", b"\r", text)
    if b"{" in text:
        text = _NEXT_OBJECT.sub(b"}\r{", text)
        text = _SPREAD_OBJECT.sub(lambda match: match[0].replace(b"\n", b"\v"), text)
    if any(ending in text for ending in (b":\n", b": \n", b"=\n", b"= \n")):
        text = _OPEN_END.sub(_join, text)
    return text


def _join(match: re.Match[bytes]) -> bytes:
    """A name with its value on the next line, or a heading such as "Test Error:"."""
    heading = _HEADING.search(match.string, max(0, match.start() - 40), match.start())
    return match[0].replace(b"\n", b"\v") if match[1] or heading else match[0]


def _cut_long_lines(text: bytes) -> bytes:
    blocks = range(0, len(text) - LONG // 2, LONG // 2)
    if all(text.find(b"\n", at, at + LONG // 2) >= 0 for at in blocks):
        return text
    return b"\n".join(
        b"\r".join(_cut(piece) if len(piece) > LONG else piece for piece in line.split(b"\r"))
        for line in text.split(b"\n")
    )


def _cut(line: bytes) -> bytes:
    if endings := _record_ends(line[len(line) // 2 :][:_SAMPLE]):
        line = endings.sub(lambda match: match[0] + b"\r", line)
    pieces = []
    for piece in line.split(b"\r"):
        start = 0
        while len(piece) - start > LONG:
            end = max(piece.rfind(b" ", start, start + LONG), start + LONG // 2)
            pieces.append(piece[start:end])
            start = end
        pieces.append(piece[start:] if start else piece)
    return b"\r".join(pieces)


def _record_ends(sample: bytes) -> re.Pattern[bytes] | None:
    """A pattern for the text that most records of `sample` end in."""
    text = lines.without_blobs(sample.decode("latin-1"))
    patterns: Counter[str] = Counter()
    for record in lines.read(text)[1:-1]:
        parts = re.split(f"({NUMBER})(?![a-z]{{3}})", text[slice(*record.tail)].lstrip())
        if len(parts) > 1 and parts[0]:
            literal = (r"\s*".join(map(re.escape, part.split(" "))) for part in parts[::2])
            patterns[re.sub(r"(\\s\*)+", r"\\s*", NUMBER.join(literal))] += 1
    common = [pattern for pattern, _ in patterns.most_common(1)]
    return re.compile(common[0].encode("latin-1")) if common else None
