"""Read a client's request. A parameter that cannot be honoured is a 400 that names it."""

from typing import Any, ClassVar, TypeVar, cast

from pydantic import BeforeValidator, ValidationError, model_validator

from app.service.tasks import BadParameter
from workers.description import Json
from workers.errors import BadRequest, ServingError
from workers.formats import codec
from workers.formats.validation import problems, validator_for
from workers.hub.forms import Form
from workers.hub.generation.forms import GenerationSettings

MAX_PARAMETERS = 256


class ClientForm(Form):
    """A parameter that is null counts as absent."""

    IGNORED: ClassVar[set[str]] = set()  # These do not bear on the answer.
    ONLY: ClassVar[dict[str, tuple[Any, ...]]] = {}  # Taken only with a value that asks for nothing.

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_PARAMETERS:  # Pydantic would build an error for each that it does not know.
            raise ValueError(f"an object may have at most {MAX_PARAMETERS} parameters, not {len(values)}")
        return {
            name: value
            for name, value in values.items()
            if value is not None and name not in cls.IGNORED and not cls._asks_nothing(name, value)
        }

    @classmethod
    def _asks_nothing(cls, name: str, value: Any) -> bool:
        """To Python 0 equals false, but `logprobs=0` asks for something."""
        alike = (each for each in cls.ONLY.get(name, ()) if isinstance(each, bool) is isinstance(value, bool))
        return value in alike

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these parameters that the client set."""
        return self.model_dump(include=set(names), exclude_none=True)


class TextsForm(ClientForm):
    """For a model that reads each text in one pass, and so may have to cut it."""

    model: str | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None

    def parameters(self) -> Json:
        """Those that are for the handler."""
        return self.given("truncate", "truncation_direction", "dimensions", "prompt_name")


def not_token_ids(hint: str = "") -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            problem = "send text, since token ids from another tokenizer mean nothing to this model"
            raise ValueError(f"{problem}. {hint}" if hint else problem)
        return value

    return BeforeValidator(check)


class GenerationForm(ClientForm, GenerationSettings):
    def settings(self) -> dict[str, Any]:
        """Many clients always send penalties of 0, which a handler need not know."""
        given = self.given(*GenerationSettings.model_fields)
        return {name: value for name, value in given.items() if value or "penalty" not in name}


F = TypeVar("F", bound=ClientForm)


def parse(form: type[F], values: dict[str, Any]) -> F:
    try:
        return cast(F, validator_for(form).validate_python(values))
    except ValidationError as error:
        listed = problems(error)
    found = next((each for each in listed if each["type"] == "extra_forbidden"), listed[0])
    name, problem = ".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ")[:300]
    if found["type"] == "extra_forbidden":
        problem = "this server does not support it"
        if values_taken := [value for value in form.ONLY.get(name, ()) if value not in ([], {}, "")]:
            problem = f"this server supports only {b' or '.join(map(codec.compact, values_taken)).decode()}"
    raise BadParameter(name, problem) if name else named_in(BadRequest(problem), values)


def named_in(error: ServingError, values: dict[str, Any]) -> ServingError:
    """A refusal that starts with the name of one of the request's parameters is about that one."""
    name, colon, problem = error.message.partition(": ")
    return BadParameter(name, problem) if error.status == 400 and colon and name in values else error
