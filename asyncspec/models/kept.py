"""The files that we keep on disk about a model."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from asyncspec.models.checkpoint import Checkpoint

FOLDER_VARIABLE = "ASYNCSPEC_CACHE"
_ABANDONED_SECONDS = 3600


def kept_path(checkpoint: Checkpoint, kind: str) -> Path:
    """A model has one file of each kind."""
    try:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("asyncspec")).expanduser()
    except RuntimeError:  # the user has no home, so nothing is found, and a write fails
        folder = Path(os.devnull)
    return folder / f"{hashlib.sha256(os.fsencode(checkpoint.identity)).hexdigest()[:32]}.{kind}"


def write_atomically(path: Path, parts: Iterable[bytes | memoryview], *, durable: bool = False) -> None:
    """Raises OSError. A power cut may leave a file damaged, unless it is `durable`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f"{path.name}.*"):  # by a process that was killed as it wrote
        if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.") as folder:
        with (draft := Path(folder, "entry")).open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
