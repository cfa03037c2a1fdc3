"""The workflows that this server has, and every change to them. No HTTP here."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import PurePosixPath

import anyio
from anyio import to_thread

from app.config.settings import ModelSettings, Settings, WorkflowSettings
from app.registry import limits, startup
from app.registry.errors import Conflict
from app.registry.model import Model
from app.registry.registry import Registry, close_opener
from app.sources.store import sweep_copies
from app.sources.urls import public_url
from app.workflows.archive import Archive, WorkflowNotFound, list_store, open_archive, store_of
from app.workflows.spec import InvalidWorkflow, Node
from app.workflows.workflow import Workflow
from workers.errors import ServingError, Unavailable

log = logging.getLogger("relight.workflows")

DEFAULT_BATCH_DELAY_MS = 50
_MARK = " (workflow)"


class Workflows:
    """Event loop only. A change that has begun is finished or undone, even if its caller is cancelled."""

    def __init__(self, registry: Registry) -> None:
        self.listed: dict[str, Workflow] = {}
        self._registry = registry
        self._store = store_of(registry.settings)
        self._unopened: dict[str, WorkflowSettings] = {}  # What a snapshot held, and start-up could not open.
        self._changing: set[str] = set()

    @property
    def startup_errors(self) -> dict[str, str]:
        """By name. They are kept with the models', where health checks and the console look."""
        errors = self._registry.startup_errors
        return {key.removesuffix(_MARK): cause for key, cause in errors.items() if key.endswith(_MARK)}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if store := self._registry.settings.workflow_store:
            await to_thread.run_sync(sweep_copies, store)
        try:
            yield
        finally:
            for workflow in self.listed.values():
                await close_opener(workflow.opener, for_good=False)

    def to_save(self) -> list[WorkflowSettings]:
        """What a snapshot keeps. One start without the store mounted must not forget what was in it."""
        registered = [workflow.declared for workflow in self.listed.values() if workflow.opener.from_api]
        return [*registered, *self._unopened.values()]

    async def find(self, name: str) -> Workflow:
        if name not in self.listed:
            await self._registry.wait_started()
        if name in self.listed:
            return self.listed[name]
        if name in self.startup_errors:
            raise Unavailable(
                f"Workflow {name} could not be opened at start-up; GET /workflows has the cause"
            )
        raise WorkflowNotFound(f"Workflow not found: {name}")

    async def load_at_startup(self, restored: Sequence[WorkflowSettings]) -> None:
        """List what `load_workflows` names, then what the API had registered. A bad one raises nothing."""
        entries = self._registry.settings.load_workflows
        # load_workflows has the syntax of load_models.
        named = startup.declared_models(Settings(load_models=entries, serve_example=False))
        configured = [WorkflowSettings(name=each.name or "", url=each.url or "") for each in named]
        if any(entry.strip().lower() == "all" for entry in entries):
            try:
                rest = await to_thread.run_sync(list_store, self._store)
            except ServingError as error:
                self._note_startup_error("all", error)
            else:
                configured += [WorkflowSettings(url=url) for url in rest if all(url != e.url for e in named)]
        for declared in configured:
            await self._load_at_startup(declared, from_api=False)
        for declared in restored:
            await self._load_at_startup(declared, from_api=True)

    async def register(self, declared: WorkflowSettings) -> Workflow:
        """Returns once every node is ready. If one fails, the others are removed again."""
        await self._registry.wait_started()
        add = functools.partial(self._add, declared, from_api=True, at_startup=False)
        return await self._registry.to_the_end(add)

    async def unregister(self, name: str) -> None:
        """The name goes at once; this returns when the requests that it had accepted are answered."""
        await self._registry.wait_started()
        if self._forget_startup_error(name):
            self._registry.changed()
            if name not in self.listed:
                return
        workflow = await self.find(name)
        del self.listed[name]
        with self._reserving(name):
            self._registry.changed()
            await self._registry.to_the_end(functools.partial(self._retire, workflow))

    async def _load_at_startup(self, declared: WorkflowSettings, *, from_api: bool) -> None:
        if from_api and declared.name in self.listed:
            log.info("Skipping the snapshot's workflow %s: the configuration has one", declared.name)
            return
        try:
            await self._add(declared, from_api=from_api, at_startup=True)
        except Exception as error:
            name = declared.name or PurePosixPath(public_url(declared.url)).stem
            self._note_startup_error(name, error)
            if from_api:
                self._unopened[name] = declared

    async def _add(self, declared: WorkflowSettings, *, from_api: bool, at_startup: bool) -> Workflow:
        opener = self._registry.opener(from_api=from_api, at_startup=at_startup)
        opener = dataclasses.replace(
            opener, settings=opener.settings.model_copy(update={"model_store": self._store})
        )
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(close_opener, opener, for_good=not at_startup)
            archive = await to_thread.run_sync(open_archive, declared.url, opener)
            name, url = declared.name or archive.name, opener.copy.path.name if opener.copy else declared.url
            if not limits.NAME.fullmatch(name):
                raise InvalidWorkflow(
                    f"{name!r:.150} cannot be a workflow's name: use letters, digits and _.-"
                )
            for warning in archive.spec.warnings:
                log.warning("Workflow %s: %s", name, warning)
            settled = declared.model_copy(update={"name": name, "url": url})
            workflow = Workflow(url=declared.url, declared=settled, spec=archive.spec, opener=opener)
            with self._reserving(name):
                # One by one: loads in threads take turns, and one kept waiting would be sent to a process.
                for node in archive.spec.nodes.values():
                    workflow.models[node.name] = model = await self._add_node(workflow, archive, node)
                    undo.push_async_callback(self._registry.remove, model)
                self.listed[name] = workflow
            undo.pop_all()
        log.info("Registered the workflow %s from %r", name, public_url(declared.url))
        if not at_startup:
            self._forget_startup_error(name)
            self._registry.changed()
        return workflow

    async def _add_node(self, workflow: Workflow, archive: Archive, node: Node) -> Model:
        options, at_startup = node.options, workflow.opener.at_startup
        declared = ModelSettings(
            name=f"{workflow.name}__{node.name}",
            response_timeout=workflow.declared.response_timeout,
            startup_timeout=workflow.declared.startup_timeout,
        )
        if node.url is None:
            own: dict[str, object] = {"url": str(archive.folder), "handler": f"{archive.handler}:{node.name}"}
            workers = 1
        else:
            delay_ms = options.max_batch_delay
            if delay_ms is None and options.batch_size:
                delay_ms = DEFAULT_BATCH_DELAY_MS
            own = {"url": node.url, "batch_size": options.batch_size, "max_batch_delay_ms": delay_ms}
            workers = max(options.min_workers, options.max_workers)
        # A model's url is held to the rules for whoever registered the workflow. Its own folder has passed.
        from_api = workflow.opener.from_api and node.url is not None
        try:
            return await self._registry.add(
                declared.model_copy(update=own),
                self._registry.opener(from_api=from_api, at_startup=at_startup),
                workers,
                wait=not at_startup,
                hidden=node.url is None,
                workflow=workflow.name,
            )
        except ServingError as error:
            what = f"model {node.name}" if node.url else f"function {node.name} (no model has that name)"
            error.message = f"Workflow {workflow.name} cannot load its {what}: {error.message}"
            raise

    async def _retire(self, workflow: Workflow) -> None:
        try:
            with anyio.move_on_after(self._registry.settings.unregister_model_timeout):
                await workflow.wait_idle()
            async with anyio.create_task_group() as tasks:
                for model in workflow.models.values():
                    tasks.start_soon(self._registry.remove, model)
        finally:
            await close_opener(workflow.opener, for_good=True)
        log.info("Unregistered the workflow %s", workflow.name)

    @contextlib.contextmanager
    def _reserving(self, name: str) -> Iterator[None]:
        if name in self.listed:
            raise Conflict(f"Workflow {name} is already registered")
        if name in self._changing:
            raise Conflict(f"Workflow {name} is being registered or unregistered")
        self._changing.add(name)
        try:
            yield
        finally:
            self._changing.remove(name)

    def _note_startup_error(self, name: str, error: Exception) -> None:
        cause = error.message if isinstance(error, ServingError) else f"{type(error).__name__}: {error}"
        log.error(
            "Cannot serve the workflow %s: %s", name, cause, exc_info=not isinstance(error, ServingError)
        )
        self._registry.startup_errors[name + _MARK] = cause

    def _forget_startup_error(self, name: str) -> bool:
        self._unopened.pop(name, None)
        return self._registry.startup_errors.pop(name + _MARK, None) is not None
