"""Find a `.war`, unpack it and read it. All of it blocks."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from app.archives.manifest import file_inside, read_json, read_yaml
from app.archives.unpack import content_root
from app.config.settings import Settings, TorchServeSettings, WorkflowSettings
from app.registry import startup
from app.sources import urls
from app.sources.opener import Opener
from app.sources.store import StoreCopy, list_store
from app.workflows.spec import InvalidWorkflow, Spec, parse_spec
from workers.errors import InvalidModel, ModelNotFound

MANIFEST_FOLDER = "WAR-INF"
MANIFEST_PATH = f"{MANIFEST_FOLDER}/MANIFEST.json"


class WorkflowNotFound(ModelNotFound):
    wire_type = "WorkflowNotFoundException"


@dataclass(frozen=True)
class Archive:
    folder: Path
    name: str
    handler: str  # The module that holds the functions.
    spec: Spec
    spec_file: Path


def store_of(settings: Settings) -> Path | None:
    return settings.workflow_store or settings.model_store


def named_workflows(settings: Settings) -> list[WorkflowSettings]:
    entries = startup.parse_entries(settings.load_workflows)
    return [WorkflowSettings(name=entry.name or "", url=entry.url or "") for entry in entries]


def configured_workflows(settings: Settings) -> list[WorkflowSettings]:
    """Those that `load_workflows` names, and then the rest of the store if it asks for all."""
    named = named_workflows(settings)
    rest = list_workflows(store_of(settings)) if startup.asks_for_all(settings.load_workflows) else []
    return named + [WorkflowSettings(url=url) for url in rest if all(url != each.url for each in named)]


def fallback_workflow_name(declared: WorkflowSettings) -> str:
    """What to call a workflow whose manifest could not be read."""
    return declared.name or PurePosixPath(urls.public_url(declared.url)).stem


def with_workflow_targets(settings: Settings) -> Settings:
    """Move the workflows among a command's targets from `models` to `load_workflows`."""
    workflows = [each for each in settings.models if each.url and _is_workflow(each.url, settings)]
    if not workflows:
        return settings
    changes: dict[str, object] = {
        "models": [each for each in settings.models if each not in workflows],
        "load_workflows": [f"{each.name}={each.url}" if each.name else each.url for each in workflows],
        "serve_example": False,
    }
    if settings.model_store is None and os.path.exists(url := str(workflows[0].url)):
        changes["model_store"] = Path(url).parent  # Its models' archives are looked for beside it.
    return settings.model_copy(update=changes)


def _is_workflow(url: str, settings: Settings) -> bool:
    is_folder = os.path.exists(Path(store_of(settings) or "", url, MANIFEST_PATH))
    return is_folder or urls.public_url(url).lower().endswith(".war")


def open_archive(url: str, opener: Opener) -> Archive:
    """`opener` has the workflow store for its store, so the rules for models' URLs hold here too."""
    urls.check_form(url)
    shown = urls.public_url(url)
    try:
        folder = content_root(_folder(url, opener), MANIFEST_FOLDER)
        return _read(folder, shown, like_torchserve=isinstance(opener.settings, TorchServeSettings))
    except ModelNotFound as error:
        raise WorkflowNotFound(error.message.replace("the model store", "the workflow store")) from None
    except InvalidModel as error:
        raise InvalidWorkflow(error.message) from None
    except OSError as error:
        raise InvalidWorkflow(f"Cannot open {shown}: {error}") from None


def list_workflows(store: Path | None) -> list[str]:
    """What `all` stands for. A fetched copy is left to the snapshot, which knows its name."""
    if store is None:
        raise WorkflowNotFound("Neither workflow_store nor model_store is configured")
    return [
        path.name
        for path in list_store(store)
        if os.path.exists(path / MANIFEST_PATH)
        or (path.suffix.lower() == ".war" and not StoreCopy(path).is_ours())
    ]


def _folder(url: str, opener: Opener) -> Path:
    if urls.is_remote(url):
        return opener.fetch(url)
    path = opener.locate(url)
    return path.resolve() if path.is_dir() else opener.unpack(path)


def _read(folder: Path, shown: str, *, like_torchserve: bool) -> Archive:
    if not (folder / MANIFEST_PATH).is_file():
        raise InvalidWorkflow(f"{shown} has no {MANIFEST_PATH}; pack it with torch-workflow-archiver")
    fields = read_json(folder / MANIFEST_PATH).get("workflow")

    def text(key: str) -> str:
        if isinstance(fields, dict) and isinstance(value := fields.get(key), str) and value.strip():
            return value.strip()
        raise InvalidWorkflow(f'{MANIFEST_PATH} needs a "workflow" object with the text "{key}"')

    name, spec_file = text("workflowName"), file_inside(folder, text("specFile"))
    try:
        spec = parse_spec(read_yaml(spec_file), like_torchserve=like_torchserve)
    except InvalidWorkflow as error:
        raise InvalidWorkflow(f"{spec_file.name}: {error.message}") from None
    has_functions = any(node.url is None for node in spec.nodes.values())
    return Archive(folder, name, text("handler").partition(":")[0] if has_functions else "", spec, spec_file)
