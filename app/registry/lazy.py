"""A lazy model is listed from its manifest, and opened by its first request. All of it blocks."""

import contextlib

from app.config.settings import ModelSettings
from app.registry.resolve import Resolved, resolve, with_requirements
from app.sources.opener import Opener
from app.sources.preview import NoPreview, Previewer
from workers.errors import InvalidModel, ServingError


def resolve_for_listing(declared: ModelSettings, opener: Opener) -> Resolved:
    """As `resolve`, except that a lazy model's archive stays packed."""
    if declared.lazy is not False:
        previewer = Previewer(opener, is_lazy=declared.lazy or opener.settings.lazy)
        try:
            with previewer.cleanup, contextlib.suppress(NoPreview):
                if (listed := resolve(declared, previewer)).spec.lazy:
                    return listed
        except ServingError:
            if previewer.is_lazy:  # Any other model is opened below, which gives the better error.
                raise
    return resolve(declared, opener)


def open_listed(listed: Resolved, declared: ModelSettings, opener: Opener) -> Resolved:
    """Unpack the model and install its requirements. A failure removes what it had put on the disk."""
    earlier = opener.cleanup.pop_all()
    try:
        resolved = resolve(declared, opener) if listed.partial else listed
        if resolved.spec.version != listed.spec.version:
            raise InvalidModel(
                f"Its archive now holds version {resolved.spec.version}; register the model again"
            )
        return with_requirements(resolved, opener)
    except BaseException:
        opener.cleanup.close()
        raise
    finally:
        opener.cleanup.callback(earlier.close)
