"""Java's properties files: their syntax, which one a start reads, and the snapshots among them."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import javaproperties
from pydantic import ValidationError

from app.config.files import read_text
from app.config.settings import SECRETS, SettingsError, SnapshotNotes, TorchServeSettings
from app.config.torchserve import model_json
from app.config.torchserve.translate import PROTECTIONS
from app.config.validate import validate

SNAPSHOT_NAME = re.compile(r"(\d{17})-(startup|snapshot|shutdown)\.cfg")
FORMAT_KEY, FORMAT = "relight_snapshot_format", "1"
# What ./config.properties held when the snapshot's server started. A later start can tell if it was edited.
DIGEST_KEY = "relight_snapshot_config_digest"
NOTES_KEY = "relight_snapshot_notes"
# One start with a permissive flag must not open every later start.
NEVER_RESTORED = ("disable_token_authorization", "enable_model_api", "authorization")


@dataclass
class StartProperties:
    """The properties that a start takes from files."""

    properties: dict[str, str] = field(default_factory=dict)
    origin: str = ""
    restored_from: Path | None = None  # A snapshot that nobody named.
    loaded_before: str = ""  # Its load_models.
    local: dict[str, str] = field(default_factory=dict)  # ./config.properties, which that snapshot replaced.
    notes: SnapshotNotes = field(default_factory=SnapshotNotes)
    withheld: list[str] = field(default_factory=list)  # Its switches that were on, and are not restored.
    warnings: list[str] = field(default_factory=list)


def parse_properties(text: str) -> dict[str, str]:
    """The last duplicate wins. Unlike in Java, spaces around a line count for nothing. Raises ValueError."""
    if "\0" in text:  # Any other text is valid, so a binary file would read as unknown keys.
        raise ValueError("this is not a text file; save it as UTF-8")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    try:
        return {key: value.strip() for key, value in javaproperties.loads("\n".join(lines)).items()}
    except javaproperties.InvalidUEscapeError as error:
        number = next((n for n, line in enumerate(lines, 1) if error.escape in line), len(lines))
        raise ValueError(f"line {number} has a malformed \\uXXXX escape; write a backslash as \\\\") from None


def format_properties(properties: Mapping[str, str]) -> str:
    return javaproperties.dumps(properties, timestamp=False)


def read_properties(file: Path) -> dict[str, str]:
    try:
        properties = parse_properties(read_text(file))
    except ValueError as error:
        raise SettingsError(f"{file}: {error}") from None
    if (version := properties.pop(FORMAT_KEY, FORMAT)) != FORMAT:
        raise SettingsError(
            f"{file} is a snapshot in format {version!r:.20}; this relight reads format {FORMAT}"
        )
    return properties


def default_file_digest(cwd: Path) -> str:
    try:
        return hashlib.sha256((cwd / "config.properties").read_bytes()).hexdigest()
    except OSError:
        return "none"


def snapshots_in(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted((path for path in folder.glob("*.cfg") if SNAPSHOT_NAME.fullmatch(path.name)), reverse=True)


def choose_properties(named: Path | None, cwd: Path, snapshot_dir: Path | None) -> StartProperties:
    """The named file, else the newest sound snapshot, else ./config.properties, else nothing."""
    if named:
        source = StartProperties(read_properties(named), str(named))
        if snapshot_dir and not SNAPSHOT_NAME.fullmatch(named.name):  # Naming a snapshot means going back.
            source.notes = _newest_notes(snapshot_dir).model_copy(update={"registered": None})
        return source
    local = cwd / "config.properties"
    source = StartProperties(read_properties(local), str(local)) if local.exists() else StartProperties()
    for snapshot in snapshots_in(snapshot_dir) if snapshot_dir else []:
        try:
            saved = _read_snapshot(snapshot)
        except SettingsError as error:
            source.warnings.append(f"Skipped the damaged snapshot {snapshot}: {error}")
        else:
            return _restore(snapshot, saved, source, local)
    return source


def _newest_notes(folder: Path) -> SnapshotNotes:
    for snapshot in snapshots_in(folder):
        with contextlib.suppress(SettingsError):
            return _notes(_read_snapshot(snapshot))
    return SnapshotNotes()


def _notes(saved: dict[str, str]) -> SnapshotNotes:
    try:
        return SnapshotNotes.model_validate_json(saved.get(NOTES_KEY, "{}"))
    except ValidationError:  # The models matter more than the notes.
        return SnapshotNotes()


def _read_snapshot(file: Path) -> dict[str, str]:
    properties = read_properties(file)
    if "model_snapshot" not in properties:
        raise SettingsError("it has no model_snapshot")
    models, workflows = model_json.read_snapshot(properties["model_snapshot"], [])
    values = {"models": models, "snapshot_workflows": workflows, "snapshot_dir": file.parent}
    validate(TorchServeSettings, values, {})
    return properties


def _restore(snapshot: Path, saved: dict[str, str], source: StartProperties, local: Path) -> StartProperties:
    source.restored_from, source.loaded_before = snapshot, saved.get("load_models", "")
    source.local, source.notes = source.properties, _notes(saved)
    if local.exists() and _edited_since(local, snapshot, saved):
        source.warnings.append(
            f"{local} changed after the last snapshot, so its settings replace the snapshot's"
        )
        source.properties = _only(saved, "model_store", "model_snapshot") | source.properties
        return source
    switches = _only(source.properties, *NEVER_RESTORED)
    source.withheld = [key for key in NEVER_RESTORED if saved.pop(key, "").lower() == "true"]
    # No snapshot holds a key, and one that was made from another file may lack these restrictions.
    keys = _only(source.properties, *SECRETS, *PROTECTIONS)
    source.properties, source.origin = keys | saved | switches, str(snapshot)
    return source


def _edited_since(local: Path, snapshot: Path, saved: dict[str, str]) -> bool:
    if DIGEST_KEY in saved:
        return saved[DIGEST_KEY] != default_file_digest(local.parent)
    return local.stat().st_mtime > snapshot.stat().st_mtime  # TorchServe wrote it.


def _only(properties: dict[str, str], *keys: str) -> dict[str, str]:
    return {key: properties[key] for key in keys if key in properties}
