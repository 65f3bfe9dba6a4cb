"""The base of every table of settings: strict about names, with errors that offer the fix."""

import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from lofistream.errors import InputError, suggest


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, not {str(value).lower()}.")
    return value


Natural = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_refuse_boolean), Field(ge=1)]


def choose(value: Any, names: Collection[str]) -> str:
    """The one of `names` that `value` spells, in any letter case."""
    if (name := str(value).strip().lower()) not in names:
        raise ValueError(f"{value!r} is not available. {suggest(value, names)}")
    return name


def name_or_function(value: Any, names: Collection[str]) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.]+:\w+", value):
        return value
    try:
        return choose(value, names)
    except ValueError as error:
        raise ValueError(f'{error} Your own function is written "module:function".') from None


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_spelling(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        checked = dict(values)
        for key, value in values.items():
            if key not in cls.model_fields:
                raise ValueError(f"there is no setting {key!r}. {suggest(key, cls.model_fields)}")
            kind = cls.model_fields[key].annotation
            if get_origin(kind) is Literal and isinstance(value, str):
                try:
                    checked[key] = choose(value, get_args(kind))
                except ValueError as error:
                    raise ValueError(f"{key} = {error}") from None
        return checked

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Self:
        """Validate `values`, or raise one InputError that names the setting and its `origin`."""
        with as_input_error(origin):
            return cls.model_validate(values)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Only what was given."""
        return ((key, value) for key, value in self if key in self.model_fields_set)


@contextmanager
def as_input_error(origin: str) -> Iterator[None]:
    """Pydantic's first complaint, as one sentence."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            message = "this setting is required."
        elif first["type"] == "list_type" and isinstance(first["input"], dict):
            message = f"needs a list of tables, each headed [[{first['loc'][-1]}]]."
        elif first["type"] != "value_error":
            message = f"{message[0].lower()}{message[1:]}, not {reprlib.repr(first['input'])}."
        place = ".".join(map(str, first["loc"]))
        raise InputError(": ".join(filter(None, (origin, place, message)))) from None
