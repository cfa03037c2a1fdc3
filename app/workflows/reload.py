"""What the `reload` setting watches of each workflow. Its models are watched like any others."""

from functools import partial
from pathlib import Path

from app.registry.reload import Files, Reloadable, Reloadables, files_at, modules_of, origin_of
from app.workflows.archive import MANIFEST_PATH
from app.workflows.registry import MARK, Workflows
from workers.scheduling.worker import WorkerView


def reloadables(workflows: Workflows) -> Reloadables:
    failed = {
        name + MARK: Reloadable(
            name,
            partial(_unopened_files, origin_of(each.url, workflows.store)),
            partial(workflows.retry, name),
        )
        for name, each in workflows.failed.items()
    }
    listed = {
        (name, MARK): Reloadable(
            name,
            partial(_files, workflows, name),
            partial(workflows.reload, name),
            partial(_workers, workflows, name),
        )
        for name in workflows.listed
    }
    return dict([*failed.items(), *listed.items()])


def _files(workflows: Workflows, name: str) -> Files:
    workflow = workflows.listed.get(name)
    origin = workflow and origin_of(workflow.declared.url, workflows.store)
    if not (workflow and origin and origin.is_dir()):
        return files_at([origin] if origin else [])
    archive = workflow.archive
    modules = [file for model in workflow.models.values() if model.hidden for file in modules_of(model.spec)]
    return files_at([archive.folder / MANIFEST_PATH, archive.spec_file, *modules])


def _unopened_files(origin: Path | None) -> Files:
    if not (origin and origin.is_dir()):
        return files_at([origin] if origin else [])
    sources = [file for file in origin.glob("*.*") if file.suffix in (".py", ".yaml", ".yml")]
    return files_at([origin / MANIFEST_PATH, *sources])


def _workers(workflows: Workflows, name: str) -> list[WorkerView]:
    models = workflows.listed[name].models.values() if name in workflows.listed else []
    return [worker for model in models if model.hidden for worker in model.pool.all_workers]
