import contextlib

from app.registry.resolve import resolve, with_requirements
from app.sources.opener import Opener
from app.sources.scratch import Scratch


@contextlib.contextmanager
def resolved(declared, settings):
    """A model that is ready to load, for as long as the block lasts."""
    with contextlib.closing(Scratch()) as scratch:
        opener = Opener(settings=settings, scratch=scratch, at_startup=True)
        try:
            yield with_requirements(resolve(declared, opener), opener)
        finally:
            opener.close(for_good=False)
