"""The base class of all schemas, and the translation of pydantic's errors to `InputError`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from harness.utils.errors import InputError, make_unknown_name_error

Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
"""A number of items in memory at once. The limit rejects a typo before it exhausts the memory."""


class Schema(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


def validate_schema[S: BaseModel](schema: type[S], values: object, context: str) -> S:
    """Parse `values`, which are Python objects or JSON bytes, as `schema`.

    Raises:
        InputError: One line with the most relevant error, prefixed by `context`.
    """
    try:
        if isinstance(values, bytes):
            return schema.model_validate_json(values)
        return schema.model_validate(values)
    except ValidationError as error:
        details = min(error.errors(), key=_rank_error)
    key_path = [str(key) for key in details["loc"] if not str(key).startswith("literal[")]
    if details["type"] == "extra_forbidden":
        key = key_path.pop()
        message = str(make_unknown_name_error("option", key, _list_field_names(schema, key_path)))
    else:
        message = details["msg"]
        if details["type"] == "value_error":  # raised by one of our validators
            message = str(details["ctx"]["error"])
        if not isinstance(details["input"], dict | bytes):
            message += f", not {details['input']!r}"
    raise InputError(": ".join(filter(None, [context, ".".join(key_path), message])))


def _rank_error(details: ErrorDetails) -> tuple[bool, bool]:
    """Return a sort key that puts the most informative error first.

    An unknown key comes first, since a misspelled key explains a missing one. For a union of a
    literal and a model, the error that a dict is not one of the literals comes last.
    """
    is_unknown_key = details["type"] == "extra_forbidden"
    is_dict_for_literal = details["type"] == "literal_error" and type(details["input"]) is dict
    return not is_unknown_key, is_dict_for_literal


def _list_field_names(schema: type[BaseModel], key_path: Sequence[str]) -> list[str]:
    """Return the field names of the model nested in `schema` at `key_path`."""
    fields = schema.model_fields
    for key in key_path:
        if key in fields:  # otherwise it is a dict key or a list index
            for model in _iterate_models(fields[key].annotation):
                fields = model.model_fields
    return list(fields)


def _iterate_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_models(argument)
