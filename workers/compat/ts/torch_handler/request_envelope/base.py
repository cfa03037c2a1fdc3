from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any


class BaseEnvelope(ABC):
    """Wraps a handler's entry point, to translate between a platform's format and plain rows."""

    def __init__(self, handle_fn: Callable[[Any, Any], Any]) -> None:
        self._handle_fn = handle_fn
        self.context: Any = None

    def handle(self, data: Any, context: Any) -> Any:
        self.context = context
        if data is None:  # The call that loads a function handler.
            return self._handle_fn(None, context)
        results = self._handle_fn(self.parse_input(data), context)
        return None if results is None else self.format_output(results)

    @abstractmethod
    def parse_input(self, data: Any) -> Any:
        """From the batch's requests to the handler's rows."""

    @abstractmethod
    def format_output(self, data: Any) -> Any:
        """From the handler's results to one response for each request."""
