"""Names, their versions, and which one is the default. Nothing here waits, so nothing here races."""

import contextlib
from collections.abc import Iterator

from app.config.traffic import Split
from app.registry.errors import Conflict, DefaultVersionInUse, VersionNotFound
from app.registry.model import Model
from workers.errors import ModelNotFound, Unavailable


class Catalog:
    def __init__(self) -> None:
        self.traffic: dict[str, Split] = {}  # By name. `app/registry/traffic.py` changes it.
        self._versions: dict[str, dict[str, Model]] = {}
        self._defaults: dict[str, Model] = {}
        self._reserved: dict[tuple[str, str], str] = {}  # To the workflow that wants it, if one does.
        self._undecided: set[str] = set()  # Start-up may still list the version that is to be the default.

    def get(self, name: str, version: str | None = None) -> Model:
        """The default version, unless one is named."""
        if version is None and name in self._undecided:
            raise Unavailable(f"The versions of model {name} are being opened")
        model = self._defaults.get(name) if version is None else self._versions.get(name, {}).get(version)
        if model is not None:
            return model
        if name not in self._versions:
            raise self._unknown(name)
        known = ", ".join(self._versions[name])
        raise VersionNotFound(f"Model {name} has no version {version}; it has {known}")

    def versions(self, name: str) -> list[Model]:
        return list(self._versions[self.get(name).name].values())

    def models(self, *, hidden: bool = False) -> list[Model]:
        """Every version, oldest first within a name. `hidden` includes the hidden ones."""
        every = [model for versions in self._versions.values() for model in versions.values()]
        return every if hidden else [model for model in every if not model.hidden]

    def listed(self, name: str, version: str) -> Model | None:
        return self._versions.get(name, {}).get(version)

    def listed_versions(self, name: str) -> list[Model]:
        return list(self._versions.get(name, {}).values())

    def is_shadow(self, name: str, version: str) -> bool:
        return name in self.traffic and self.traffic[name].shadow == version

    def is_default(self, model: Model) -> bool:
        return self._defaults.get(model.name) is model

    def _unknown(self, name: str) -> Exception:
        return ModelNotFound(f"Model not found: {name}")

    @contextlib.contextmanager
    def _reserving(self, name: str, version: str, workflow: str) -> Iterator[None]:
        """Hold a name and version while its model gets ready to be listed."""
        if version in self._versions.get(name, {}):
            raise Conflict(f"Model version {version} is already registered for model {name}")
        if (name, version) in self._reserved:
            raise Conflict(f"Model version {version} is already being registered for model {name}")
        owners = [model.workflow for model in self._versions.get(name, {}).values()]
        owners += [owner for (other, _), owner in self._reserved.items() if other == name]
        if owners and (workflow or any(owners)):
            raise Conflict(f"The name {name} is taken, and a workflow's node cannot have a second version")
        self._reserved[name, version] = workflow
        try:
            yield
        finally:
            del self._reserved[name, version]

    def _list(self, model: Model, *, as_default: bool) -> None:
        self._versions.setdefault(model.name, {})[model.version] = model
        if as_default or model.name not in self._defaults:
            self._defaults[model.name] = model

    def _unlist(self, model: Model) -> None:
        versions, split = self._versions[model.name], self.traffic.get(model.name)
        if len(versions) == 1:
            del self._versions[model.name], self._defaults[model.name]
        elif self.is_default(model):
            raise DefaultVersionInUse(
                f"{model.version} is the default version of {model.name}; "
                "make another one the default, or unregister the others first"
            )
        elif split and split.weights.get(model.version):
            raise Conflict(f"{model.spec.label} takes traffic; first change or end /traffic/{model.name}")
        else:
            del versions[model.version]
        if split and model.name in self._versions and (rest := split.without(model.version)):
            self.traffic[model.name] = rest
        else:
            self.traffic.pop(model.name, None)
