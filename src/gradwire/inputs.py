"""What all readers of users' files share: bytes as text, and what failed downloads leave."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

_STAND_INS = {
    re.compile(rb"version https://(?:git-lfs|hawser)\.github\.com/spec/"): (
        "is a Git LFS pointer, not the file that it stands for. Run: git lfs pull"
    ),
    re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<(?:!doctype html|html)\b"): (
        "is an HTML page, such as a site's viewer or its login. Download the raw file."
    ),
}
#: How many of a file's first bytes `stand_in` needs.
HEAD_BYTES = 1024


def encoding_of(head: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    return json.detect_encoding(head)


def decode(blocks: Iterable[bytes], errors: str = "strict") -> Iterator[str]:
    """The text of a file, block by block. The first block decides the encoding."""
    blocks = iter(blocks)
    head = next(blocks, b"")
    return codecs.iterdecode(chain([head], blocks), encoding_of(head), errors)


def stand_in(head: bytes) -> str:
    """What a failed download left in place of a file, in words to follow its name, or nothing."""
    return next((text for start, text in _STAND_INS.items() if start.match(head[:HEAD_BYTES])), "")
