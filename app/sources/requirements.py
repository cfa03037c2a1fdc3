"""Install a model's requirements.txt into a cached environment that holds only what the server lacks."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import logging
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from app.archives.manifest import read_text
from app.archives.unpack import Checkpoint, keep_going
from workers import clock
from workers.errors import InvalidModel
from workers.failures import hide_url_secrets
from workers.placement.scan import is_installed

log = logging.getLogger("relight.registry")

FORMAT = 1  # Of a cached environment. It is part of the key.
MAX_OUTPUT_BYTES = 8000  # The end of the installer's output, where it gives the cause.
_POLL_S = 0.05
_STAND_IN = "relight-stand-in"
_REDIRECTS = {"PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "UV_SYSTEM_PYTHON"}


def install(
    requirements: Path,
    model_dir: Path,
    cache: Path,
    *,
    timeout_s: float,
    hidden_env: str = "",
    checkpoint: Checkpoint = keep_going,
) -> tuple[Path, ...]:
    """Return the folders to import from: none if the server already has everything.

    Safe to call from several threads and servers at once. An environment counts only once it is whole.
    """
    deadline = clock.now() + timeout_s

    def check() -> None:
        checkpoint()
        if clock.now() > deadline:
            raise TimeoutError(f"it took more than {timeout_s:g} s (install_timeout)")

    environment = cache / _key(requirements, model_dir, checkpoint)
    complete = environment / "complete"
    with tempfile.TemporaryFile() as output:
        try:
            with _locked(environment.with_suffix(".lock"), check) as lock:
                if not complete.exists():
                    log.info("Installing %s into %s", requirements, environment)
                    with _building(environment) as command:
                        command += ["-r", str(requirements)]
                        _run(command, model_dir, hidden_env, output, lock, check)
                    complete.touch()
        except OSError as error:
            raise InvalidModel(
                f"Cannot install {requirements.name}: {error}\n{hide_url_secrets(_tail(output))}".strip()
            ) from None
    packages = _site_packages(environment)
    return (packages,) if any(packages.glob("*-info")) else ()


def _key(requirements: Path, model_dir: Path, checkpoint: Checkpoint) -> str:
    """Changes with the requirements, the local files that they name, and what the server has."""
    digest = hashlib.sha256(repr((FORMAT, sys.version, sys.prefix, sorted(_server_packages()))).encode())
    pending, seen = [requirements], set()
    while pending:
        listing = pending.pop()
        if listing.resolve() in seen:
            continue
        seen.add(listing.resolve())
        text = re.sub(r"(^|\s)#.*", "", read_text(listing))
        digest.update(repr([line.split() for line in text.splitlines() if line.strip()]).encode())
        if re.search(r"^\s*(-e|--editable)", text, re.MULTILINE):
            digest.update(bytes(model_dir))  # An editable install points back at this copy of the model.
        included = re.findall(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", text, re.MULTILINE)
        pending += [listing.parent / name for name in included if os.path.isfile(listing.parent / name)]
        for path in _local_files(text, [model_dir, listing.parent]):
            checkpoint()
            with path.open("rb") as file:
                digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _local_files(text: str, folders: list[Path]) -> list[Path]:
    """The wheels and source trees that some word of `text` names."""
    words = {word.removeprefix("file:") for word in re.split(r"[\s=@;\[\"']+", text)} - {""}
    named = {folder / word for folder in folders for word in words if os.path.exists(folder / word)}
    found = {file for path in named if path != path.parent for file in [path, *path.rglob("*")]}
    return sorted(file for file in found if file.is_file() and "__pycache__" not in file.parts)


def _server_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*user, *site.getsitepackages()]


def _server_packages() -> dict[tuple[str, str], str]:
    """The metadata of each package that the server has, by name and version."""
    found: dict[str, tuple[str, str]] = {}
    for package in importlib.metadata.distributions(path=_server_folders()):
        metadata = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        fields = dict(re.findall(r"^(Name|Version): *(\S+)", metadata.partition("\n\n")[0], re.MULTILINE))
        if len(fields) == 2:
            found.setdefault(re.sub(r"[-_.]+", "_", fields["Name"]).lower(), (fields["Version"], metadata))
    return {(name, version): metadata for name, (version, metadata) in found.items()}


def _site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


@contextlib.contextmanager
def _locked(path: Path, check: Callable[[], None]) -> Iterator[int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:  # Polled, since a blocking flock has no deadline.
                check()
                time.sleep(_POLL_S)
        yield file.fileno()


@contextlib.contextmanager
def _building(environment: Path) -> Iterator[list[str]]:
    """Make a virtual environment that sees the server's packages, and yield its install command."""
    shutil.rmtree(environment, ignore_errors=True)  # What an interrupted install left.
    try:
        venv.create(environment, symlinks=True)
        packages = _site_packages(environment)
        bridge = packages / "server.pth"
        bridge.write_text("".join(f"{folder}\n" for folder in _server_folders()))
        yield _installer(environment / "bin" / "python", packages)
        bridge.unlink()
        for marker in list(packages.glob(f"*.dist-info/{_STAND_IN}")):
            shutil.rmtree(marker.parent)
    except BaseException:
        shutil.rmtree(environment, ignore_errors=True)
        raise


def _installer(python: Path, packages: Path) -> list[str]:
    """pip where there is one, since that is what TorchServe's users have configured."""
    if is_installed("pip"):
        # -P: an archive's own `queue.py` must not shadow what pip imports.
        return [str(python), "-P", "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
    uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if uv is None:
        raise FileNotFoundError("the server's Python has no pip, and uv is not on its PATH")
    # uv does not follow .pth files. Metadata without code tells it what the server already has.
    for (name, version), metadata in _server_packages().items():
        info = packages / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(metadata, encoding="utf-8")
        (info / _STAND_IN).touch()
        files = "METADATA", "RECORD", _STAND_IN
        (info / "RECORD").write_text("".join(f"{info.name}/{file},,\n" for file in files))
    return [uv, "pip", "install", "--no-progress", "--python", str(python)]


def _run(
    command: list[str], cwd: Path, hidden_env: str, output: IO[bytes], lock: int, check: Callable[[], None]
) -> None:
    # Building a package runs the archive's code, so it sees no more than the handler would.
    hidden = {name for name in os.environ if hidden_env and re.fullmatch(hidden_env, name)} | _REDIRECTS
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={name: value for name, value in os.environ.items() if name not in hidden},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],  # If the server is killed, the next one waits for this installer to end.
        start_new_session=True,
    ) as installer:
        try:
            while installer.poll() is None:
                check()
                time.sleep(_POLL_S)
        except BaseException:
            os.killpg(installer.pid, signal.SIGKILL)  # With the compilers that it started.
            raise
    if installer.returncode:
        raise ChildProcessError(f"the installer exited with status {installer.returncode}")


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
    return output.read().decode(errors="replace")
