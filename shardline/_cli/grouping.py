"""Lets a command take its flags as dataclasses, so that commands can share and forward them."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

Command = Callable[..., Any]


def grouped(variables: Mapping[str, list[str]] | None = None) -> Callable[[Command], Command]:
    """Makes each field of a command's dataclass parameters a flag, and rebuilds the dataclasses.

    `variables` maps a flag's name to the environment variables that also set it.
    """

    def decorate(command: Command) -> Command:
        groups: dict[str, Any] = {}
        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(
                parameter.annotation
            ):
                groups[parameter.name] = parameter.annotation
                parameters += inspect.signature(parameter.annotation).parameters.values()
            else:
                parameters.append(parameter)
        parameters = [
            _as_flag(parameter, (variables or {}).get(parameter.name)) for parameter in parameters
        ]

        @functools.wraps(command)
        def flat(**values: Any) -> Any:
            for name, group in groups.items():
                fields = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
                values[name] = group(**fields)
            return command(**values)

        flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flat

    return decorate


def _as_flag(parameter: inspect.Parameter, variables: list[str] | None) -> inspect.Parameter:
    if variables:
        kind, option = get_args(parameter.annotation)
        option = copy.copy(option)
        option.envvar, option.show_envvar = variables, False
        parameter = parameter.replace(annotation=Annotated[kind, option])
    return parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
