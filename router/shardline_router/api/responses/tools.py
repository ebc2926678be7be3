"""The Responses API's kinds of tools, each shown to the model as a plain function."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator
from pydantic_core import from_json

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.limits import MAX_TOOLS
from shardline_router.core.request import Tool, ToolChoice

# The client runs tools of these types. OpenAI hosts the others, or trains its models to know them.
_CLIENT_TYPES = ("function", "custom", "namespace")
_FREE_TEXT = "input"  # A custom tool is a function with this one argument.


class FreeTextFormat(JsonModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = documented("The model reads it, but it is not enforced.", "")


class ResponsesTool(JsonModel):
    type: str = documented('"function", "custom" or "namespace". Others are ignored.', "function")
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = documented("Whether a call's arguments are held to `parameters`.", False)
    format: FreeTextFormat | None = documented("For a custom tool.")
    tools: List["ResponsesTool"] = documented("A namespace's members.", [], max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_of_ignored_types(cls, data: Any) -> Any:
        """Such a tool may use the same field names for other things."""
        ignored = isinstance(data, dict) and data.get("type") not in (None, *_CLIENT_TYPES)
        return {"type": data["type"]} if ignored else data

    def as_function(self, name: str, preface: str) -> Tool:
        description = "\n\n".join(filter(None, [preface, self.description]))
        if self.type == "function":
            return Tool(name, description, self.parameters, self.strict)
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and self.format.type == "grammar":
            text["description"] += f" Its {self.format.syntax} grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {_FREE_TEXT: text}, "required": [_FREE_TEXT]}
        return Tool(name, description, schema)

    def echo(self) -> dict[str, Any]:
        """The tool as a response lists it."""
        common = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "namespace":
            return common | {"tools": [tool.echo() for tool in offered(self.tools)]}
        if self.type == "custom":
            grammar = self.format and self.format.type == "grammar" and self.format.model_dump()
            return common | {"format": grammar or {"type": "text"}}
        return common | {"parameters": self.parameters, "strict": self.strict}


class ToolName(JsonModel):
    type: str
    name: str = ""
    namespace: str = ""


class ResponsesToolChoice(ToolName):
    """One tool, or with the type "allowed_tools", several."""

    mode: Literal["auto", "required"] = "auto"
    tools: List[ToolName] = Field([], max_length=MAX_TOOLS)

    def echo(self) -> dict[str, Any]:
        unused = {"name", "namespace"} if self.type == "allowed_tools" else {"mode", "tools"}
        given = self.model_dump(exclude=unused, exclude_unset=True)
        return given | ({"mode": self.mode} if self.type == "allowed_tools" else {})


class Callee(NamedTuple):
    """What the client knows a function as."""

    name: str
    namespace: str = ""
    custom: bool = False


class Toolset:
    """A request's tools as functions, and the way back from a function's name."""

    def __init__(self, tools: Iterable[ResponsesTool]) -> None:
        self.functions: list[Tool] = []
        self._callees: dict[str, Callee] = {}
        for tool in offered(tools):
            _check_name(tool)
            if tool.type != "namespace":
                self._add(tool, "", "")
                continue
            # A namespace's description is shown once, so that it does not fill the context.
            for index, member in enumerate(offered(tool.tools)):
                _check_name(member)
                self._add(member, tool.name, "" if index else tool.description)

    def _add(self, tool: ResponsesTool, namespace: str, preface: str) -> None:
        if tool.type == "namespace":
            raise invalid("tools", "may not have a namespace inside a namespace")
        if len(self.functions) == MAX_TOOLS:
            raise invalid("tools", f"may have at most {MAX_TOOLS}, counting namespaces' members")
        name = function_name(tool.name, namespace)
        self.functions.append(tool.as_function(name, preface))
        self._callees[name] = Callee(tool.name, namespace, tool.type == "custom")

    def callee(self, function: str) -> Callee:
        """A name that the model made up is passed on, so that the client can tell it so."""
        return self._callees.get(function) or Callee(function)

    def choose(
        self, choice: str | ResponsesToolChoice
    ) -> tuple[ToolChoice | str, Sequence[str] | None]:
        """Returns `Chat`'s `tool_choice` and `allowed_tools`."""
        if isinstance(choice, str):
            return ToolChoice[choice.upper()], None
        if choice.type == "allowed_tools":
            mode, wanted = ToolChoice[choice.mode.upper()], choice.tools
        else:
            mode, wanted = ToolChoice.REQUIRED, [choice]
        names = [name for one in wanted if one.type in _CLIENT_TYPES for name in self._find(one)]
        if mode is ToolChoice.REQUIRED and not names:
            raise invalid("tool_choice", "must name a function or a custom tool; none is hosted")
        if choice.type != "allowed_tools" and len(names) == 1:
            return names[0], None
        return (mode, names) if names else (ToolChoice.NONE, None)

    def _find(self, wanted: ToolName) -> list[str]:
        callees, exact = self._callees.items(), function_name(wanted.name, wanted.namespace)
        if wanted.type == "namespace":
            found = [name for name, callee in callees if callee.namespace == wanted.name]
        elif exact in self._callees:
            found = [exact]
        else:  # A member may go by its own name.
            found = [name for name, callee in callees if callee.name == exact]
        if not found:
            raise invalid("tool_choice", f"names {excerpt(exact)}, which is not in `tools`")
        return found


def _check_name(tool: ResponsesTool) -> None:
    if not tool.name:
        raise invalid("tools", "each need a `name` beside `type`, not inside a `function`")


def offered(tools: Iterable[ResponsesTool]) -> list[ResponsesTool]:
    return [tool for tool in tools if tool.type in _CLIENT_TYPES]


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def free_text_arguments(text: str) -> dict[str, Any]:
    return {_FREE_TEXT: text}


def free_text_of(arguments: str) -> str:
    """A custom tool's input, even if the call was cut off or its one argument is misnamed."""
    with contextlib.suppress(ValueError):
        parsed = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(parsed, dict):
            only = next(iter(parsed.values())) if len(parsed) == 1 else None
            if isinstance(text := parsed.get(_FREE_TEXT, only), str):
                return text
    return arguments
