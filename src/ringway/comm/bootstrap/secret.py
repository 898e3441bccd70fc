"""The secret that the ranks of a job share: the setting `token`, or the user's key file."""

import contextlib
import hmac
import os
import stat
from pathlib import Path

import msgspec

from ringway import errors

_LARGEST_KEY = 4096


class Secret(msgspec.Struct, frozen=True):
    value: bytes
    file: Path | None = None  # the key file, if it comes from there

    def __repr__(self) -> str:
        return f"Secret(file={self.file!r})"

    def derive(self, purpose: bytes, *nonces: bytes) -> bytes:
        """32 bytes that only a holder of the secret can make, and that do not give it away."""
        return hmac.digest(self.value, b"".join([purpose, b"\0", *nonces]), "sha256")


def find(token: str | None) -> Secret:
    if token is not None:
        return Secret(os.fsencode(token))
    path = key_file()
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            mode, key = path.stat().st_mode, file.read(_LARGEST_KEY + 1)
    except OSError as error:
        raise errors.Error(
            f"cannot use the key file {path}: {error.strerror}. "
            "Mend that, or give every rank the same RINGWAY_TOKEN."
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise errors.Error(f"the key file {path} is open to other users. Run `chmod 600 {path}`.")
    if len(key) > _LARGEST_KEY:
        raise errors.Error(f"the key file {path} has over {_LARGEST_KEY} bytes, so it is no key.")
    if not key.strip():
        raise errors.Error(f"the key file {path} is empty. Remove it, and a new one is made.")
    return Secret(key.strip(), path)


def key_file() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not folder.is_absolute():
        try:
            folder = Path.home() / ".config"
        except RuntimeError:  # as in a container that runs under a user id with no name
            raise errors.Error(
                "this user has no home folder for the key file. "
                "Set HOME, or give every rank the same RINGWAY_TOKEN."
            ) from None
    return folder / "ringway" / "key"


def _create(path: Path) -> None:
    """Of ranks that try at once, one wins, and none sees half a key, also on NFS."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"key-{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "w") as file:
            print(os.urandom(32).hex(), file=file, flush=True)
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()
