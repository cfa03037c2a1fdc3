"""The settings of one model's traffic."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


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
    shadow: Annotated[str, Field(min_length=1)] | None = None  # It gets copies, and its answers are dropped.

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
        return self

    def without(self, version: str) -> "Split | None":
        weights = {each: weight for each, weight in self.weights.items() if each != version}
        shadow = None if self.shadow == version else self.shadow
        if any(weights.values()):
            return Split(weights=weights, shadow=shadow)
        return Split(shadow=shadow) if shadow else None


def _one_level(key: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        return [(f"{key}.{inner}", each) for inner, each in value.items()]
    return [(key, value)]


class TrafficChoice(BaseModel):
    """A split that the API set or ended, with what the configuration said at the time."""

    split: Split | None = None
    configured: Split | None = None
