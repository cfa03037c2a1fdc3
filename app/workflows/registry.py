"""The workflows that this server has, and every change to them. No HTTP here."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator

import anyio
from anyio import to_thread

from app.config.settings import ModelSettings, WorkflowSettings
from app.registry import limits
from app.registry.errors import Conflict
from app.registry.model import Model
from app.registry.registry import Registry, close_opener
from app.registry.saved import Configured, Saved
from app.sources.store import sweep_copies
from app.sources.urls import public_url
from app.workflows.archive import (
    WorkflowNotFound,
    configured_workflows,
    fallback_workflow_name,
    named_workflows,
    open_archive,
    store_of,
)
from app.workflows.spec import InvalidWorkflow, Node
from app.workflows.workflow import Workflow
from workers import clock
from workers.errors import ServingError, Unavailable

log = logging.getLogger("relight.workflows")

DEFAULT_BATCH_DELAY_MS = 50
MARK = " (workflow)"  # After a workflow's name, among the start-up errors.


class Workflows:
    """Event loop only. A change that has begun is finished or undone, even if its caller is cancelled."""

    def __init__(self, registry: Registry) -> None:
        self.listed: dict[str, Workflow] = {}
        self._registry = registry
        self.store = store_of(registry.settings)
        self._unopened: dict[str, WorkflowSettings] = {}  # What a snapshot held, and start-up could not open.
        self.failed: dict[str, WorkflowSettings] = {}  # What the configuration names, and start-up could not.
        self._changing: set[str] = set()

    @property
    def startup_errors(self) -> dict[str, str]:
        """By name. They are kept with the models', where health checks and the console look."""
        errors = self._registry.startup_errors
        return {key.removesuffix(MARK): cause for key, cause in errors.items() if key.endswith(MARK)}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if store := self._registry.settings.workflow_store:
            await to_thread.run_sync(sweep_copies, store)
        try:
            yield
        finally:
            for workflow in self.listed.values():
                await close_opener(workflow.opener, for_good=False)

    def add_to(self, saved: Saved) -> None:
        """What could not be opened is kept too: one start without the store mounted must not forget it."""
        assert saved.configured
        for workflow in self.listed.values():
            (saved if workflow.opener.from_api else saved.configured).workflows.append(workflow.declared)
        saved.workflows += self._unopened.values()
        saved.configured.workflows += self.failed.values()
        for name in self._unopened | self.failed:
            saved.configured.errors.pop(name + MARK, None)
        for model in self._nodes():
            saved.configured.node_workers[model.name] = model.pool.min_workers, model.pool.max_workers

    async def find(self, name: str) -> Workflow:
        if name not in self.listed:
            await self._registry.wait_started()
        return self.get(name)

    def get(self, name: str) -> Workflow:
        if name in self.listed:
            return self.listed[name]
        if name in self.startup_errors:
            raise Unavailable(
                f"Workflow {name} could not be opened at start-up; GET /workflows has the cause"
            )
        raise WorkflowNotFound(f"Workflow not found: {name}")

    async def load_at_startup(self, saved: Saved) -> None:
        """List what `load_workflows` names, then what the API had registered. A bad one raises nothing."""
        configured = saved.configured or Configured(workflows=await self._configured())
        for declared in configured.workflows:
            await self._load_at_startup(declared, from_api=False)
        for declared in saved.workflows:
            await self._load_at_startup(declared, from_api=True)
        for model in self._nodes():
            if model.name in configured.node_workers:
                model.scale(*configured.node_workers[model.name])

    async def _configured(self) -> list[WorkflowSettings]:
        try:
            return await to_thread.run_sync(configured_workflows, self._registry.settings)
        except ServingError as error:
            self._registry.note_startup_error(f"all{MARK}", error)
            return named_workflows(self._registry.settings)

    async def reload(self, name: str) -> None:
        """Serve the workflow as its files are now. Until every node has loaded, the old graph answers."""
        old = self.listed[name]
        previous = old.opener.cleanup.pop_all()  # The old functions' files stay until they have gone.
        old.opener.cleanup.callback(previous.close)
        archive = await to_thread.run_sync(open_archive, old.declared.url, old.opener)
        for warning in archive.spec.warnings:
            log.warning("Workflow %s: %s", name, warning)
        new = Workflow(url=old.url, declared=old.declared, archive=archive, opener=old.opener)
        async with contextlib.AsyncExitStack() as undo:
            # New nodes go first, since adding one can be undone.
            for node in sorted(archive.spec.nodes.values(), key=lambda node: node.name in old.models):
                if model := old.models.get(node.name):
                    await self._reload_node(new, node, model, old.spec.nodes[node.name])
                else:
                    model = await self._add_node(new, node, at_startup=False)
                    undo.push_async_callback(self._remove_node, model)
                new.models[node.name] = model
            if self.listed.get(name) is not old:
                raise WorkflowNotFound(f"Workflow {name} was unregistered meanwhile")
            self.listed[name] = new
            undo.pop_all()
        with anyio.CancelScope(shield=True):
            await self._remove_nodes(old, old.models.keys() - new.models.keys())
            await to_thread.run_sync(previous.close)

    async def retry(self, name: str) -> None:
        """Open a configured workflow that start-up could not."""
        await self.add(self.failed[name], from_api=False, at_startup=False)
        self._forget_startup_error(name)

    async def register(self, declared: WorkflowSettings) -> Workflow:
        """Returns once every node that is not lazy is ready. If one fails, the others are removed again."""
        await self._registry.wait_started()
        add = functools.partial(self.add, declared, from_api=True, at_startup=False)
        return await self._registry.to_the_end(add)

    async def unregister(self, name: str) -> None:
        """Remove the name at once, and return when the requests that it had accepted are answered."""
        await self._registry.wait_started()
        if self._forget_startup_error(name):
            self._registry.changed()
            if name not in self.listed:
                return
        workflow = await self.find(name)
        del self.listed[name]
        with self._reserving(name):
            self._registry.changed()
            await self._registry.to_the_end(functools.partial(self.retire, workflow))

    async def _load_at_startup(self, declared: WorkflowSettings, *, from_api: bool) -> None:
        if from_api and declared.name in self.listed:
            log.info("Skipping the snapshot's workflow %s: the configuration has one", declared.name)
            return
        try:
            await self.add(declared, from_api=from_api, at_startup=True)
        except Exception as error:
            name = fallback_workflow_name(declared)
            self._registry.note_startup_error(name + MARK, error)
            (self._unopened if from_api else self.failed)[name] = declared

    async def add(self, declared: WorkflowSettings, *, from_api: bool, at_startup: bool) -> Workflow:
        opener = self._registry.opener(from_api=from_api, at_startup=at_startup)
        opener.settings = opener.settings.model_copy(update={"model_store": self.store})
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
            workflow = Workflow(url=declared.url, declared=settled, archive=archive, opener=opener)
            with self._reserving(name):
                # One by one: only one thread loads at a time, and a node that waits goes to a process.
                for node in archive.spec.nodes.values():
                    workflow.models[node.name] = model = await self._add_node(workflow, node, at_startup)
                    undo.push_async_callback(self._registry.remove, model)
                self.listed[name] = workflow
            undo.pop_all()
        log.info("Registered the workflow %s from %r", name, public_url(declared.url))
        if not at_startup:
            self._forget_startup_error(name)
            self._registry.changed()
        return workflow

    async def retire(self, workflow: Workflow) -> None:
        try:
            await self._remove_nodes(workflow, workflow.models)
        finally:
            await close_opener(workflow.opener, for_good=True)
        log.info("Unregistered the workflow %s", workflow.name)

    def _nodes(self) -> list[Model]:
        return [model for workflow in self.listed.values() for model in workflow.models.values()]

    async def _add_node(self, workflow: Workflow, node: Node, at_startup: bool) -> Model:
        # A model's url is held to the rules for whoever registered the workflow. Its own folder has passed.
        from_api = workflow.opener.from_api and bool(node.url)
        opener = self._registry.opener(from_api=from_api, at_startup=at_startup)
        opener.part_of = workflow.opener
        with _naming(workflow, node):
            return await self._registry.add(
                _declared(workflow, node),
                opener,
                _workers(node),
                wait=not at_startup,
                hidden=node.url is None,
                workflow=workflow.name,
            )

    async def _reload_node(self, workflow: Workflow, node: Node, model: Model, before: Node) -> None:
        """A model that the spec describes as before keeps its workers."""
        declared = _declared(workflow, node)
        if node.url is None or declared != _declared(workflow, before):
            model.opener.from_api = workflow.opener.from_api and bool(node.url)
            with _naming(workflow, node):
                await self._registry.reload(model, declared)
            model.hidden, model.url = node.url is None, str(declared.url)
        if _workers(node) != _workers(before):
            model.scale(_workers(node), _workers(node))

    async def _remove_node(self, model: Model) -> None:
        with anyio.CancelScope(shield=True):
            await self._registry.remove(model)

    async def _remove_nodes(self, workflow: Workflow, names: Iterable[str]) -> None:
        with clock.move_on_after(self._registry.settings.unregister_model_timeout):
            await workflow.wait_idle()
        async with anyio.create_task_group() as tasks:
            for name in names:
                tasks.start_soon(self._registry.remove, workflow.models[name])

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

    def _forget_startup_error(self, name: str) -> bool:
        self._unopened.pop(name, None)
        self.failed.pop(name, None)
        return self._registry.startup_errors.pop(name + MARK, None) is not None


def _declared(workflow: Workflow, node: Node) -> ModelSettings:
    values = workflow.declared.model_dump(include={"response_timeout", "startup_timeout"})
    archive, options = workflow.archive, node.options
    if node.url is None:
        # A function has nothing to unpack, and only loading it shows that the spec names it rightly.
        values |= {"url": str(archive.folder), "handler": f"{archive.handler}:{node.name}", "lazy": False}
    else:
        delay_ms = options.max_batch_delay
        if delay_ms is None and options.batch_size:
            delay_ms = DEFAULT_BATCH_DELAY_MS
        values |= {"url": node.url, "batch_size": options.batch_size, "max_batch_delay_ms": delay_ms}
    return ModelSettings(name=f"{workflow.name}__{node.name}", **values)


def _workers(node: Node) -> int:
    return max(node.options.min_workers, node.options.max_workers) if node.url else 1


@contextlib.contextmanager
def _naming(workflow: Workflow, node: Node) -> Iterator[None]:
    """Have an error say which node it is about."""
    try:
        yield
    except ServingError as error:
        what = f"model {node.name}" if node.url else f"function {node.name} (no model has that name)"
        error.message = f"Workflow {workflow.name} cannot load its {what}: {error.message}"
        raise
