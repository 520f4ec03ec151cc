"""Downloads from the Hugging Face hub, with one progress bar, and one sentence for each way to fail."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, model_info, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from asyncspec.types.config import HubAccess
from asyncspec.types.errors import StartupError, first_line

_BYTES_BAR = "huggingface_hub.snapshot_download"  # the name of one of the three bars that it opens
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Repository:
    """Its first download fixes the commit. If the hub does not list it, the cache alone is read."""

    def __init__(self, name: str, revision: str | None, access: HubAccess) -> None:
        self.name = name
        self.access = access
        self.revision = revision
        self.listing: set[str] = set()
        self.failure: str | None = None  # why there is no listing
        try:  # snapshot_download asks too, but with no timeout, and it hides a failure if some files are cached
            info = model_info(name, revision=revision, token=access.token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self.listing = {file.rfilename for file in info.siblings or ()}
        except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
            raise StartupError(self._explain(error)) from None
        except Exception as error:  # the hub raises its own errors, its HTTP client's, and OSError
            self.failure = self._explain(error)

    def download(self, patterns: list[str]) -> Path:
        """Returns the commit's folder in the cache."""
        try:
            with _progress(self.name) as bar:
                folder = snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.access.cache_dir,
                    token=self.access.token,
                    allow_patterns=patterns,
                    local_files_only=bool(self.failure),
                    tqdm_class=bar,
                )
        except errors.IncompleteSnapshotError as error:  # what it lacks may be of no use here, so the caller checks
            self.failure = self.failure or self._explain(error)
            folder = error.snapshot_path
        except Exception as error:
            raise StartupError(self.failure or self._explain(error)) from None
        self.revision = Path(folder).name
        return Path(folder)

    def _explain(self, error: BaseException) -> str:
        name = self.name
        match error:
            case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
                return self._explain(cause)
            case errors.HFValidationError():
                return f"{name} is not a folder; check the path, or give a name on the hub, as owner/model."
            case errors.GatedRepoError():
                return f"{name} is gated; accept its licence at {constants.ENDPOINT}/{name}, then {_LOG_IN}."
            case errors.RepositoryNotFoundError():
                return (
                    f"{name} is not a folder or a model on the hub; check the spelling, or if it is private, {_LOG_IN}."
                )
            case errors.RevisionNotFoundError():
                return f"{name} has no branch, tag or commit {self.revision}; check the revision."
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
                return f"The hub refused access to {name}; check the name, and {_LOG_IN} with a valid token."
            case errors.OfflineModeIsEnabled():
                return (
                    f"{name} is not a folder or fully cached; check the name, or unset HF_HUB_OFFLINE to download it."
                )
            case OSError(strerror=str(reason)):
                advice = "change --download-dir" if self.access.cache_dir else "set HF_HUB_CACHE"
                folder = self.access.cache_dir or constants.HF_HUB_CACHE
                return f"{name} cannot be saved in {folder} ({reason}); fix that, or {advice}."
        reason = first_line(error)
        return (
            f"{name} is not a folder or fully cached, and {constants.ENDPOINT} cannot be reached ({reason}); "
            "check the name and the network, and try again."
        )


@contextmanager
def _progress(name: str) -> Iterator[type[tqdm]]:
    """The library's own bars print for cached files too, count bytes only on a terminal, and are left open."""
    with ExitStack() as bars:

        class Progress(tqdm):
            def __init__(self, **options: Any) -> None:
                ours = {"disable": options.get("name") != _BYTES_BAR, "leave": False, "bar_format": None, "miniters": 1}
                super().__init__(**options | ours)  # type: ignore[no-untyped-call]
                bars.enter_context(self)

            def display(self, msg: str | None = None, pos: int | None = None) -> Any:
                self.desc = f"Downloading {name}"
                return self.total and super().display(msg, pos)  # the total is 0 until a download starts

        yield Progress
