"""The whole cause of a failure, for the log, the management API and the CLI."""

import hashlib
import importlib
import re
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from workers.errors import ServingError
from workers.libraries import imported_versions

Kind = Literal["load", "handler", "timeout", "death", "stall"]

MAX_TEXT_CHARS = 20_000  # Of a message or a traceback.
_HANDLING = Path(__file__).with_name("handling")
# Every call of a handler, and its load, passes through one of these.
_CALLERS = tuple(str(_HANDLING / name) for name in ("handler.py", "executors", "stages"))
_HIDDEN = ("<frozen importlib", importlib.__file__, f"{_HANDLING}/")

# A password or a query may hold an apostrophe, so only one that looks like a closing quote ends a URL.
_URL = re.compile(r"(?<=://)(?:[^\s'\"<>]++|'(?![\s\"<>,;:.)\]}]|\w+://|$))+")
# The second form is a password with an unescaped `/`, `?` or `#`, which looks like a bad port.
_LOGIN = re.compile(r"^([^/?#]*@|[^/?#:\[]*:(?!\d*([/?#]|$)).*@)")

NO_ROOM = "NoRoom"  # The type of a load that the memory budgets forbid. Clients may read its message.


@dataclass(frozen=True, kw_only=True)
class Failure:
    kind: Kind
    type: str  # An exception's name, or how the worker ended.
    message: str
    location: str = ""  # "file:line", in the model's own code where it has a frame.
    traceback: str = ""
    missing_package: str = ""
    time: float = field(default_factory=time.time)
    raised_in: str = ""  # The innermost function and its line, which may be a library's.
    versions: dict[str, str] = field(default_factory=dict, compare=False)  # Of the libraries there.
    id: str = ""  # Its repeats have the same. The pool sets it.

    @classmethod
    def from_exception(cls, kind: Kind, error: BaseException, model_dir: Path) -> "Failure":
        report = traceback.TracebackException.from_exception(error)
        report.stack = _handlers_part(report.stack, model_dir)
        location = locate(report.stack, model_dir)
        if isinstance(error, SyntaxError) and error.filename:
            location = f"{error.filename}:{error.lineno}"
        missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        return cls(
            kind=kind,
            type=type(error).__name__,
            message=clip(hide_url_secrets(str(report))),
            location=location,
            traceback=clip(hide_url_secrets("".join(report.format()))),
            missing_package=missing,
            raised_in=f"{report.stack[-1].name}:{report.stack[-1].lineno}" if report.stack else "",
            versions=imported_versions(),
        )

    def identified(self, label: str, digest: str, model_dir: Path) -> "Failure":
        """With its id, which depends neither on the input nor on where the model was unpacked."""
        file, _, line = self.location.rpartition(":")
        if self.kind == "timeout" or self.type == "Timeout":  # A loop is caught on any of its lines.
            line = self.traceback.rpartition(f'{file}", line {line}, in ')[2].partition("\n")[0]
        place = file.removeprefix(f"{model_dir}/"), line, self.raised_in
        cause = repr((label, digest, self.kind, self.type, *place))
        return replace(self, id=hashlib.sha256(cause.encode()).hexdigest()[:12])

    @property
    def summary(self) -> str:
        return summarise(self.type, self.message, self.location, self.missing_package)


def summarise(type: str, message: str, location: str, missing_package: str = "") -> str:
    text = f"{type}: {message}" if message else type
    if location:
        text += f" (at {location})"
    if missing_package:
        text += f"; the package {missing_package!r} is neither installed nor in the archive"
    return text


class LoadFailed(ServingError):
    """For whoever may manage the model: unlike other errors, it names files."""

    def __init__(self, model: str, failure: Failure) -> None:
        super().__init__(f"Model {model} failed to load: {failure.summary}")
        self.failure = failure


def _handlers_part(stack: list[traceback.FrameSummary], model_dir: Path) -> traceback.StackSummary:
    """Without the frames that lead up to the handler, or that import it: they are the same every time."""
    start = 0
    for index, frame in enumerate(stack):
        file = frame.filename
        if file.startswith(_CALLERS):
            start = index + 1
        elif start and not file.startswith(_HIDDEN) and Path(file).is_relative_to(model_dir):
            break  # Any frame of ours below this one was called by the handler.
    kept = [frame for frame in stack[start:] if not frame.filename.startswith(_HIDDEN)]
    return traceback.StackSummary.from_list(kept if start else kept or stack)


def in_handler(dumped_stack: str) -> bool:
    return any(caller in dumped_stack for caller in _CALLERS)


def describe_stack(stack: list[traceback.FrameSummary], model_dir: Path) -> tuple[str, str]:
    """The line that a handler is on, and how it got there."""
    stack = _handlers_part(stack, model_dir)
    return locate(stack, model_dir), clip("".join(stack.format()))


def locate(stack: list[traceback.FrameSummary], model_dir: Path) -> str:
    """The innermost line of the model's own code, or failing that the innermost line."""
    own = [frame for frame in stack if Path(frame.filename).is_relative_to(model_dir)] or stack
    return f"{own[-1].filename}:{own[-1].lineno}" if own else ""


def hide_url_secrets(text: str) -> str:
    """The text without the login and the query of each URL in it: they hold passwords and signatures."""
    return _URL.sub(lambda found: public_part(found[0]), text)


def public_part(after_scheme: str) -> str:
    """The host and the path of a URL."""
    return re.split(r"[?#]", _LOGIN.sub("", after_scheme))[0]


def clip(text: str) -> str:
    """Cut the middle, since a traceback names its exception last. The result is valid UTF-8."""
    half = MAX_TEXT_CHARS // 2
    if len(text) > MAX_TEXT_CHARS:
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
