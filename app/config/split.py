"""The settings of one model's traffic."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

FOR_SHADOWS = ("tolerance", "min_cosine", "ignore")


class Split(BaseModel):
    """How a model's versions share its requests: a `[traffic.NAME]` table, or `PUT /traffic/NAME`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
    )

    # By version, in any unit. With none, the default version answers everything.
    weights: dict[str, Annotated[float, Field(ge=0, le=10**9)]] = {}
    shadow: Annotated[str, Field(min_length=1)] | None = None  # It gets copies of the requests.

    # How far the shadow's answers may be from the live ones, and still count as the same.
    tolerance: Annotated[float, Field(ge=0, strict=True)] = 1e-4
    min_cosine: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.999
    ignore: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=100)] = []  # Keys.

    # A version is rolled back when more than this share of its last `min_requests` requests have failed.
    max_error_rate: Annotated[float, Field(ge=0, lt=1, strict=True)] | None = None
    min_requests: Annotated[int, Field(ge=1, le=100_000, strict=True)] = 50

    @field_validator("weights", mode="before")
    @classmethod
    def _join_dotted(cls, weights: Any) -> Any:
        """TOML reads `1.0 = 90` as a table within a table."""
        for _ in range(8):
            if isinstance(weights, dict):
                weights = dict(pair for key, value in weights.items() for pair in _one_level(key, value))
        return weights

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if not (self.weights or self.shadow):
            raise ValueError("give weights, a shadow, or both")
        if self.weights and not any(self.weights.values()):
            raise ValueError("at least one weight must be above 0")
        if self.weights.get(self.shadow or ""):
            raise ValueError(f"version {self.shadow} cannot both have a weight and be the shadow")
        given = self.model_dump(exclude_defaults=True)
        if not self.shadow and (idle := [name for name in FOR_SHADOWS if name in given]):
            raise ValueError(f"{idle[0]} is for comparing a shadow's answers, and there is no shadow")
        if self.max_error_rate is None and "min_requests" in given:
            raise ValueError("min_requests is for rolling back, which needs max_error_rate too")
        return self

    def without(self, version: str) -> "Split | None":
        weights = {each: weight for each, weight in self.weights.items() if each != version}
        return self.reduced_to(weights, None if self.shadow == version else self.shadow)

    def reduced_to(self, weights: dict[str, float], shadow: str | None) -> "Split | None":
        """With those of its other settings that still apply. None if nothing is left to split or copy."""
        weights = weights if any(weights.values()) else {}
        kept = self.model_dump(exclude=set() if shadow else set(FOR_SHADOWS))
        return Split(**kept | {"weights": weights, "shadow": shadow}) if weights or shadow else None


def _one_level(key: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        return [(f"{key}.{inner}", each) for inner, each in value.items()]
    return [(key, value)]


class Rollback(BaseModel):
    """Why the server took a version out of a split."""

    version: str
    time: float  # In seconds since the epoch.
    errors: int
    requests: int
    max_error_rate: float
    reason: str


class TrafficChoice(BaseModel):
    """A split that the API or a rollback has changed, with what the configuration said at the time."""

    split: Split | None = None
    configured: Split | None = None
    rollbacks: list[Rollback] = []
