"""Fetch the files that serving needs, and no others, into Hugging Face's cache, or find them there."""

import contextlib
import io
import logging
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from app.archives.formats import explain_listing
from app.archives.manifest import read_json
from app.archives.unpack import Checkpoint
from app.config.settings import Settings
from app.sources.hub.files import (
    CARD,
    CONFIG,
    MODULES,
    SENTENCE_CONFIG,
    has_weights,
    is_complete,
    lists_an_adapter,
    small_files,
    weight_files,
)
from app.sources.hub.tasks import detect_task
from app.sources.progress import Transfer, run_abandonable, transferring
from app.sources.urls import DownloadFailed
from workers.errors import InvalidModel, ModelNotFound
from workers.failures import hide_url_secrets
from workers.hub import ADAPTER_CONFIG
from workers.hub.adapters.folders import check_adapter
from workers.hub.options import HubOptions

log = logging.getLogger("relight.registry")

LISTING_TIMEOUT_S = 15


class Download:
    """One model's way onto the disk. `repository` is ORG/NAME, with or without @REVISION."""

    def __init__(
        self, repository: str, options: HubOptions, settings: Settings, *, is_part: bool = False
    ) -> None:
        self._label = f"hf:{repository}"
        self._name, _, revision = repository.partition("@")
        self._revision = revision or None
        self._options = options
        self._settings = settings
        self._is_part = is_part
        self._abandoned = threading.Event()
        self._commit = ""  # The hub's, once it has answered.
        try:
            huggingface_hub.utils.validate_repo_id(self._name)
        except errors.HFValidationError as error:
            raise InvalidModel(f"{self._label} is not of the form hf:ORG/NAME[@REVISION]: {error}") from None

    def run(self, checkpoint: Checkpoint) -> tuple[Path, str | None]:
        """The model's folder and its tag. Whatever goes wrong with the hub, a whole cached copy will do."""
        timeout_s = self._settings.download_timeout
        too_slow = DownloadFailed(f"{self._label} took more than {timeout_s:g} s (download_timeout)")
        try:
            return run_abandonable(self._explained, timeout_s, too_slow, checkpoint)
        except (DownloadFailed, InvalidModel, ModelNotFound) as error:
            folder = _cached_copy(self._name, self._revision)
            if folder is None or (isinstance(error, InvalidModel) and folder.name == self._commit):
                raise
            level = logging.INFO if huggingface_hub.is_offline_mode() else logging.WARNING
            log.log(level, "Using the cached copy of %s, commit %.8s (%s)", self._label, folder.name, error)
            return folder, _cached_tag(folder)

    def _explained(self, abandoned: threading.Event) -> tuple[Path, str]:
        self._abandoned = abandoned
        try:
            return self._from_hub()
        except errors.GatedRepoError:
            raise DownloadFailed(f"{self._label} is gated: accept its terms, then set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise ModelNotFound(f"{self._label} is not on the hub; if it is private, set HF_TOKEN") from None
        except (InvalidModel, DownloadFailed):
            raise
        except Exception as error:  # The library lets its HTTP client's errors through, and changes clients.
            cause = hide_url_secrets(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
            raise DownloadFailed(f"Cannot download {self._label}: {cause}") from None

    def _from_hub(self) -> tuple[Path, str]:
        info = huggingface_hub.model_info(
            self._name, revision=self._revision, files_metadata=True, timeout=LISTING_TIMEOUT_S
        )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        tag = info.pipeline_tag or ""
        if not sizes.keys() & {CONFIG, MODULES, ADAPTER_CONFIG}:
            raise self._another_format(sizes, tag, f"has no {CONFIG}, so it is not a model for transformers")
        first = [name for name in (CONFIG, MODULES, SENTENCE_CONFIG, ADAPTER_CONFIG, CARD) if name in sizes]
        # Files are asked for by commit, which leaves the cache's branch on its last whole copy.
        self._commit = info.sha
        folder = _snapshots_of(self._name) / self._commit
        with transferring(self._label) as transfer:
            self._fetch(first, sizes, folder, transfer)
            if not has_weights(sizes, folder):
                raise self._another_format(sizes, tag, "has no PyTorch weights")
            _remember_tag(folder, tag)
            if ADAPTER_CONFIG in sizes:
                check_adapter(read_json(folder / ADAPTER_CONFIG), self._label)
            if not (self._is_part or lists_an_adapter(sizes)):  # An adapter's task depends on its base.
                detect_task(self._label, folder, tag, self._options.task)
            small = small_files(sizes, folder, with_code=self._options.trust_remote_code)
            self._fetch(small, sizes, folder, transfer)
            weights = weight_files(sizes, folder)
            if absent := set(weights) - sizes.keys():
                raise InvalidModel(f"{self._label} lacks {min(absent)}, which the index of its weights names")
            self._fetch(weights, sizes, folder, transfer)  # They come last, and so mark a finished download.
        with contextlib.suppress(errors.LocalEntryNotFoundError):  # The hub has just gone away.
            # Asking by the revision's name moves the branch. The file is there already.
            huggingface_hub.hf_hub_download(self._name, first[0], revision=self._revision)
        return folder, tag

    def _another_format(self, names: Iterable[str], tag: str, lack: str) -> InvalidModel:
        label = f"{self._label}, for {tag}," if tag else self._label
        return InvalidModel(explain_listing(names, label) or f"{label} {lack}")

    def _fetch(self, names: list[str], sizes: dict[str, int], folder: Path, transfer: Transfer) -> None:
        missing = [name for name in names if not (folder / name).exists()]
        transfer.total += sum(sizes[name] for name in missing)
        for name in missing:
            self._check(transfer)
            bar = _reporting_to(transfer, not sizes[name], lambda: self._check(transfer))
            huggingface_hub.hf_hub_download(self._name, name, revision=folder.name, tqdm_class=bar)

    def _check(self, transfer: Transfer) -> None:
        if max(transfer.total, transfer.done) > (limit := self._settings.max_archive_size):
            raise DownloadFailed(f"{self._label} is larger than {limit} bytes (max_archive_size)")
        if self._abandoned.is_set():
            raise DownloadFailed(f"The download of {self._label} was given up")


def _snapshots_of(name: str) -> Path:
    """The folder in which each commit of a repository has one of its own."""
    repository = repo_folder_name(repo_id=name, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve().joinpath(repository, "snapshots")


def _cached_copy(name: str, revision: str | None) -> Path | None:
    refs_folder = _snapshots_of(name).with_name("refs")
    refs = {
        file.relative_to(refs_folder).as_posix(): file.read_text().strip()
        for file in refs_folder.rglob("*")
        if file.is_file()
    }
    revision = revision or constants.DEFAULT_REVISION
    snapshots = {folder.name: folder for folder in _snapshots_of(name).glob("*")}
    commits = [refs.get(revision, revision)]
    if revision == constants.DEFAULT_REVISION and revision in refs:
        # Other programs move the branch before they download, and so can leave it on half of a newer commit.
        earlier = snapshots.keys() - refs.values()
        commits += sorted(earlier, key=lambda commit: snapshots[commit].stat().st_mtime, reverse=True)
    for commit in commits:
        if commit in snapshots and is_complete(snapshots[commit], _listed(name, commit)):
            return snapshots[commit]
    return None


def _tag_file(snapshot: Path) -> Path:
    return snapshot.parents[1] / f"relight-{snapshot.name}.tag"


def _remember_tag(snapshot: Path, tag: str) -> None:
    """The hub works out tags that no file states, and the task must be the same while the hub is away."""
    with contextlib.suppress(OSError):  # A read-only cache.
        if not (file := _tag_file(snapshot)).exists() or file.read_text() != tag:
            file.write_text(tag)


def _cached_tag(snapshot: Path) -> str | None:
    try:
        return _tag_file(snapshot).read_text()
    except OSError:  # Another program downloaded it.
        return None


def _listed(name: str, commit: str) -> list[str]:
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []


def _reporting_to(transfer: Transfer, size_unknown: bool, check: Callable[[], None]) -> Any:
    """The library reports progress only to a tqdm."""
    downloading = threading.get_ident()

    class Bar(huggingface_hub.utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, file=io.StringIO(), disable=True)
            transfer.total += (total or 0) if size_unknown else 0
            transfer.advance(initial)
            check()

        def update(self, n: float | None = 1) -> None:
            transfer.advance(int(n or 0))
            # Xet calls from a thread of its own and only prints what is raised, so it stops between files.
            if threading.get_ident() == downloading:
                check()

        # Without these two, Xet makes a second bar for the network's bytes, and each would count twice.

        def update_transfer(self, n: float | None = 1) -> None: ...

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    return Bar
