"""The base class of JSON request bodies, and the fields that OpenAI and TGI share."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from shardline_router.api.translation import json_object, run_request_work, schema_constraint
from shardline_router.core.errors import invalid
from shardline_router.core.request import Constraint
from shardline_router.telemetry.calls import Call

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # Stops at the first bad entry, to bound the work.
_TYPE_NAMES = {"str", "int", "float", "bool"}  # Each JsonModel adds its own.


def documented(description: str, default: Any = None, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


# Unknown keys are ignored, and null means unset. The engine checks the ranges of values.
# A subclass's name and docstring appear in the OpenAPI document.
class JsonModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _TYPE_NAMES.add(cls.__name__)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    async def read(cls, body: bytes, call: Call) -> Self:
        return await run_request_work(call, lambda: cls.parse(body))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(json_object(body))
        except ValidationError as error:
            # A union fails once for each member. Report the member that matched most deeply.
            errors = [(_path(e["loc"]), e["msg"]) for e in error.errors(include_input=False)]
            first_field = [e for e in errors if e[0][:1] == errors[0][0][:1]]
            path, reason = max(first_field, key=lambda e: sum(not part.isdigit() for part in e[0]))
            raise invalid(".".join(path)[:200], f"is not valid: {reason}") from None


def _path(location: tuple[int | str, ...]) -> list[str]:
    """The path to a field, without the type names that pydantic inserts for a union's members."""
    return [part for part in map(str, location) if part not in _TYPE_NAMES and "[" not in part]


class NamedSchema(JsonModel):
    name: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")


class Format(JsonModel):
    """OpenAI's response_format, and TGI's grammar."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: str | dict[str, Any] | None = documented("TGI's: the schema or the regex.")

    def constraint(self, field: str) -> Constraint | None:
        value = self.value
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(value, str):
                raise invalid(field, "needs the regex as its `value`")
            return Constraint("regex", value)
        if self.type == "json_schema" and self.json_schema:
            value = self.json_schema.schema_
        elif self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        elif self.type == "json_object" and value is None:
            value = {"type": "object"}
        return schema_constraint(value, field)
