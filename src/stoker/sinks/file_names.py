"""Gives each key a file name of its own, which stays inside its folder and reads like the key."""

import hashlib
import itertools
import re
import unicodedata

_MAX_BYTES, _MAX_FOLDERS = 120, 6
# Characters that some file system refuses or drops; % and ~, which are used here; a dot that would
# hide a file or leave the folder; and one that would give a folder the name of another key's file.
_UNSAFE = re.compile(r'[/\\<>:"|?*%~]|^[. ]|[. ]$|\.(?=(?:txt|npy|png|jsonl)$)', re.IGNORECASE)
# The first letter of what Windows takes for a device, with any suffix.
_DEVICE = re.compile(r"^(?=(?:con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(?:\.|$)).", re.IGNORECASE)


class FileStems:
    """A `/` makes a folder, and `%2E` and the like stand for what a name cannot hold.

    >>> stems = FileStems()
    >>> [stems.new(key) for key in ["val/loss", "../x", "val/Loss", "aux/loss", "nul"]]
    ['val/loss', '%2E%2E/x', 'val/Loss~2', '%61ux/loss', '%6Eul']
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, key: str) -> str:
        parts = key.split("/")
        stem = "/".join(map(_part, parts if len(parts) <= _MAX_FOLDERS + 1 else [key]))
        candidates = itertools.chain([stem], (f"{stem}~{n}" for n in itertools.count(2)))
        return self.reserve(next(c for c in candidates if _folded(c) not in self._taken))

    def reserve(self, stem: str) -> str:
        self._taken.add(_folded(stem))
        return stem


def _folded(stem: str) -> str:
    """The form in which macOS and Windows compare names."""
    return unicodedata.normalize("NFD", stem).casefold()


def _part(text: str) -> str:
    safe = _UNSAFE.sub(lambda match: _escaped(match[0]), text)
    safe = _DEVICE.sub(lambda match: _escaped(match[0]), safe)
    encoded = "".join(c if c.isprintable() else _escaped(c) for c in safe).encode()
    if len(encoded) > _MAX_BYTES:
        digest = hashlib.sha256(encoded).hexdigest()[:12]
        return f"{encoded[:_MAX_BYTES].decode(errors='ignore')}~{digest}"
    return encoded.decode() or "%"


def _escaped(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
