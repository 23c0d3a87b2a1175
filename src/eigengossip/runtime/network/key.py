"""The secret that the sites of a job share."""

import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from platformdirs import user_config_path

KEY = "EIGENGOSSIP_KEY"


@dataclass(frozen=True)
class Key:
    """32 random bytes, in hexadecimal. Its repr does not show them."""

    text: str = field(repr=False)

    @classmethod
    def fresh(cls) -> "Key":
        """Return a new one."""
        return cls(secrets.token_hex(32))

    @classmethod
    def parse(cls, text: str, source: str | Path) -> "Key":
        """Return the key that someone has pasted. The error does not quote it."""
        if not re.fullmatch("[0-9a-f]{64}", text := text.strip().lower()):
            raise ValueError(
                f"{source} is not a key, which has 64 hexadecimal digits. A passphrase could be "
                "guessed; copy what `eigengossip key` prints at one site to all others."
            )
        return cls(text)


def key_in_use() -> Key:
    """Return the environment's key, or else the user's own, which is made on first use."""
    if text := os.environ.get(KEY, "").strip():
        return Key.parse(text, KEY)
    path = user_config_path("eigengossip", appauthor=False) / "key"
    try:
        if not path.exists():
            _create(path)
        return Key.parse(path.read_text("utf-8-sig", "replace"), path)
    except OSError as error:
        raise OSError(f"The key cannot be kept in {path} ({error.strerror}); set {KEY}.") from None


def _create(path: Path) -> None:
    """Write a key that only its owner can read. Of sites that start together, the first does."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if not path.exists():
            (scratch := path.with_name(".key")).touch(0o600)
            scratch.write_text(Key.fresh().text + "\n")
            scratch.replace(path)
