"""Which of a model's requirements the server does not meet. It runs no installer, and asks no index."""

import importlib.metadata
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion

from app.archives.manifest import file_inside, read_text
from app.sources import urls
from workers.errors import InvalidModel

MAX_NAMED = 10  # In one message.

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(\S+)")
_EDITABLE = re.compile(r"^(-e|--editable)[\s=]*")


def unmet_requirements(listing: str, model_dir: Path) -> list[str]:
    """Each requirement that is not met, with what the server has in its place."""
    packages = _Packages(model_dir)
    try:
        lines = _lines(file_inside(model_dir, listing), set())
        found = (f"{_shown(line):.200} ({why})" for line, soft in lines if (why := packages.lack(line, soft)))
        unmet = list(itertools.islice(found, MAX_NAMED + 1))
    except (InvalidModel, ValueError, RecursionError) as error:  # ValueError: a marker that makes no sense.
        return [f"packages that cannot be checked ({error})"]
    return unmet if len(unmet) <= MAX_NAMED else [*unmet[:MAX_NAMED], "and more"]


def _lines(file: Path, seen: set[Path], optional: bool = False) -> Iterator[tuple[str, bool]]:
    """Each requirement in pip's format, and whether it is only a constraint on what is installed."""
    seen.add(file.resolve())
    lines = [re.sub(r"(^|\s)#.*", "", line) for line in read_text(file).splitlines()]
    for line in "\n".join(lines).replace("\\\n", "").split("\n"):
        line = _EDITABLE.sub("", line.strip())
        if include := _INCLUDE.match(line):
            is_constraint = include[1] in ("-c", "--constraint")
            if is_constraint and urls.is_url(include[2]):
                continue  # It asks for no package.
            if urls.is_url(include[2]):
                yield include[2], optional
            elif (other := file.parent / include[2]).resolve() not in seen:
                yield from _lines(other, seen, optional or is_constraint)
        elif line and not line.startswith("-"):  # The other options only say how to install.
            yield re.split(r"\s+--", line)[0], optional


def _shown(line: str) -> str:
    return re.sub(r"[\w+]+://\S+", lambda url: urls.public_url(url[0]), line)


class _Packages:
    """What a handler could import: the server's packages, and any that were installed into its folder."""

    def __init__(self, model_dir: Path) -> None:
        self._model_dir = model_dir
        self._path = [str(model_dir), *sys.path]
        self._followed: set[tuple[str, str]] = set()  # Extras may need each other.

    def lack(self, line: str, optional: bool) -> str:
        """How the server falls short of this line, or nothing if it does not."""
        try:
            wanted = _requirement(line)
        except ValueError:  # A folder or a URL, which says nothing of the package's name.
            every = importlib.metadata.distributions(path=self._path)
            return "" if any(self._came_from(each, line) for each in every) else "not installed"
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            return ""
        return self._lack(wanted, optional)

    def _lack(self, wanted: Requirement, optional: bool = False) -> str:
        name = canonicalize_name(wanted.name)
        if name == "torchserve":  # Handlers want it for `ts`, which we provide.
            return ""
        found = next(iter(importlib.metadata.distributions(name=name, path=self._path)), None)
        if found is None:
            return "" if optional else "not installed"
        if not _is_allowed(found.version, wanted):
            return f"the server has {found.version}"
        if wanted.url and not self._came_from(found, wanted.url):
            return f"the server has {found.version}, from elsewhere"
        for extra in sorted(wanted.extras):
            if (name, extra) not in self._followed:
                self._followed.add((name, extra))
                for needed in _added_by(extra, found):
                    if lack := self._lack(needed):
                        return f"it needs {needed.name}{needed.specifier}: {lack}"
        return ""

    def _came_from(self, package: importlib.metadata.Distribution, source: str) -> bool:
        """Installers note where a package came from, if that was not an index (PEP 610)."""
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        source = source.partition("#")[0].strip()
        if not urls.is_url(source):
            source = (self._model_dir / source.partition("[")[0]).resolve().as_uri()
        if not (vcs := origin.get("vcs_info")):
            return urls.public_url(origin.get("url", "")) == urls.public_url(source)
        url, _, revision = urls.without_login(source).partition("+")[2].partition("@")
        is_same = revision == vcs.get("requested_revision") or vcs["commit_id"].startswith(revision)
        return bool(is_same and url == urls.without_login(origin["url"]))


def _requirement(line: str) -> Requirement:
    """A wheel stands for the name and version in its file's name. Raises ValueError."""
    if wheel := re.search(r"([^/\s@]+\.whl)(\[[^]]*\])?(?:[?#]\S*)?\s*(;.*)?$", line):
        name, version, *_ = parse_wheel_filename(unquote(wheel[1]))
        return Requirement(f"{name}{wheel[2] or ''}=={version}{wheel[3] or ''}")
    return Requirement(line)


def _is_allowed(version: str, wanted: Requirement) -> bool:
    try:
        return not wanted.specifier or wanted.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False


def _added_by(extra: str, package: importlib.metadata.Distribution) -> Iterator[Requirement]:
    for text in package.requires or ():
        try:
            needed = Requirement(text)
        except InvalidRequirement:  # Older installers accepted more.
            continue
        marker = needed.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            yield needed
