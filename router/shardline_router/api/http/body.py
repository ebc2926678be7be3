"""JSON bodies. Unknown keys are ignored, and null means unset; ranges are checked later."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from shardline_router.api.translation import json_object, on_request, schema_constraint
from shardline_router.core.errors import invalid
from shardline_router.core.request import Constraint
from shardline_router.telemetry.calls import Call

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # or each bad entry would cost an error


def about(description: str, default: Any = None, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Document(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    async def read(cls, body: bytes, call: Call) -> Self:
        return await on_request(call, lambda: cls.parse(body))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(json_object(body))
        except ValidationError as error:
            # Of a union's members, the one that got furthest.
            errors = [(_path(own["loc"]), own["msg"]) for own in error.errors(include_input=False)]
            same = [own for own in errors if own[0][:1] == errors[0][0][:1]]
            path, reason = max(same, key=lambda own: sum(not part.isdigit() for part in own[0]))
            raise invalid(".".join(path)[:200], f"is not valid: {reason}") from None


def _path(location: tuple[int | str, ...]) -> list[str]:
    """Less the names of unions' members."""
    return [part for part in map(str, location) if part != "str" and "[" not in part]


class NamedSchema(Document):
    name: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")


class Format(Document):
    """OpenAI's response_format, and TGI's grammar."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: str | dict[str, Any] | None = about("TGI's: the schema or the regex.")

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
