"""Fetch the files that serving needs, and no others, into Hugging Face's own cache."""

import contextlib
import io
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from app.registry.errors import DownloadFailed
from app.sources.hub.tasks import CARD, CONFIG, detect_task
from app.sources.progress import Transfer, transferring
from workers.errors import InvalidModel, ModelNotFound
from workers.hub.options import HubOptions, TaskName

log = logging.getLogger("relight.registry")

LISTING_TIMEOUT_S = 15

_FOLDER = r"(\d+_\w+/)?"  # The root, or a sentence-transformers module's.
_SMALL = re.compile(rf"{_FOLDER}[\w.-]+\.(json|txt|model|jinja|tiktoken|spm|codes)")
_WEIGHTS = [  # The first kind that a folder has.
    re.compile(rf"{_FOLDER}model(-\d+-of-\d+)?\.safetensors"),
    re.compile(rf"{_FOLDER}pytorch_model(-\d+-of-\d+)?\.bin"),
]


class Download:
    """`run` blocks, and gives up soon after `abandoned` is set."""

    def __init__(self, repository: str, options: HubOptions, max_bytes: int) -> None:
        self._label = f"hf:{repository}"
        self._name, _, revision = repository.partition("@")
        self._revision = revision or None
        self._options = options
        self._max_bytes = max_bytes

    def run(self, abandoned: threading.Event) -> tuple[Path, TaskName]:
        try:
            with _requests_unlogged():
                return self._online(abandoned)
        except errors.GatedRepoError:
            raise DownloadFailed(f"{self._label} is gated: accept its terms, then set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise ModelNotFound(f"{self._label} is not on the hub; if it is private, set HF_TOKEN") from None
        except errors.HFValidationError as error:
            raise InvalidModel(f"{self._label} is not of the form hf:ORG/NAME[@REVISION]: {error}") from None
        except (InvalidModel, DownloadFailed):
            raise
        except Exception as error:  # The library lets its HTTP client's errors through, and changes clients.
            return self._offline(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")

    def _online(self, abandoned: threading.Event) -> tuple[Path, TaskName]:
        info = huggingface_hub.model_info(
            self._name, revision=self._revision, files_metadata=True, timeout=LISTING_TIMEOUT_S
        )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        if CONFIG not in sizes:
            raise InvalidModel(f"{self._label} has no {CONFIG}, so it is not a model for transformers")
        # Asked for by the revision's name, so that the cache can find it again without the hub.
        folder = Path(huggingface_hub.hf_hub_download(self._name, CONFIG, revision=self._revision)).parent
        task = self._options.task or detect_task(self._label, folder, info.pipeline_tag)
        wanted = needed_files(list(sizes), with_code=self._options.trust_remote_code)
        if not any(kind.fullmatch(name) for kind in _WEIGHTS for name in wanted):
            raise InvalidModel(f"{self._label} has no PyTorch weights")
        missing = [name for name in wanted if not (folder / name).exists()]
        with transferring(self._label, sum(sizes[name] for name in missing)) as transfer:
            for name in missing:
                self._check(transfer, abandoned)
                bar = _reporting_to(transfer, not sizes[name], lambda: self._check(transfer, abandoned))
                huggingface_hub.hf_hub_download(self._name, name, revision=folder.name, tqdm_class=bar)
        return folder, task

    def _offline(self, cause: str) -> tuple[Path, TaskName]:
        config = huggingface_hub.try_to_load_from_cache(self._name, CONFIG, revision=self._revision)
        folder = Path(config).parent if isinstance(config, str) else None
        if not folder or not any(kind.fullmatch(f.name) for f in folder.iterdir() for kind in _WEIGHTS):
            raise DownloadFailed(f"Cannot download {self._label}: {cause}")
        level = logging.INFO if huggingface_hub.is_offline_mode() else logging.WARNING
        log.log(level, "Using the cached copy of %s, without the hub (%s)", self._label, cause)
        return folder, self._options.task or detect_task(self._label, folder)

    def _check(self, transfer: Transfer, abandoned: threading.Event) -> None:
        if max(transfer.total, transfer.done) > self._max_bytes:
            raise DownloadFailed(f"{self._label} is larger than {self._max_bytes} bytes (max_archive_size)")
        if abandoned.is_set():
            raise DownloadFailed(f"The download of {self._label} was given up")


def needed_files(names: Sequence[str], *, with_code: bool) -> list[str]:
    """One format of weights, of the several on offer. They go last, and so mark a finished download."""
    small = [name for name in names if _SMALL.fullmatch(name) or name == CARD]
    code = [name for name in names if with_code and name.endswith(".py")]
    weights: dict[str, list[str]] = {}
    for kind in reversed(_WEIGHTS):
        found = [(match[1] or "", name) for name in names if (match := kind.fullmatch(name))]
        weights |= {folder: [name for own, name in found if own == folder] for folder, _ in found}
    return [*small, *code, *(name for folder in sorted(weights, reverse=True) for name in weights[folder])]


def _reporting_to(transfer: Transfer, size_unknown: bool, check: Callable[[], None]) -> Any:
    """The library reports progress only to a tqdm."""

    class Bar(huggingface_hub.utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, file=io.StringIO(), disable=True)
            transfer.total += (total or 0) if size_unknown else 0
            transfer.advance(initial)

        def update(self, n: float | None = 1) -> None:
            transfer.advance(int(n or 0))
            check()

    return Bar


@contextlib.contextmanager
def _requests_unlogged() -> Iterator[None]:
    """The library's HTTP client logs every URL, signed ones too."""
    thread = threading.get_ident()

    def from_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, ("httpx", "httpx2")):
            logger.addFilter(from_others)
            undo.callback(logger.removeFilter, from_others)
        yield
