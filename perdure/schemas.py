"""A tool's JSON Schema, and checking a model's arguments against it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import islice
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError, to_json

from perdure.errors import ConfigurationError, ToolCallError, explain
from perdure.signatures import EMPTY, Parameter, split_annotated
from perdure.text import cut_middle

_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "unevaluatedProperties"}


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, and every request would pay for them."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class TypedArguments:
    """The arguments that a function's type hints describe."""

    def __init__(self, tool: str, parameters: Sequence[Parameter], descriptions: Mapping[str, str]) -> None:
        self._tool = tool
        self._names = [parameter.name for parameter in parameters]
        # Fields go by number and alias, because pydantic keeps names such as `schema` and `_id` for itself.
        fields: dict[str, Any] = {
            f"field{n}": _field(each, descriptions.get(each.name)) for n, each in enumerate(parameters)
        }
        try:
            self._model: type[BaseModel] = create_model(
                "Arguments", __config__=ConfigDict(extra="forbid"), **fields
            )
            self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        except (PydanticUserError, SchemaError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigurationError(f"Tool {tool!r}: its type hints give no JSON Schema: {cause}") from error
        del self.schema["title"]

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            # Going through JSON lets strict models take dates and enums, and gives the body its own copy.
            model = self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            raise invalid_arguments(self._tool, explain(error)) from None
        except Exception as error:
            raise invalid_arguments(self._tool, f"checking them raised {type(error).__name__}") from error
        return {name: getattr(model, f"field{n}") for n, name in enumerate(self._names)}


def _field(parameter: Parameter, description: str | None) -> Any:
    hint, extras = split_annotated(Any if parameter.hint is EMPTY else parameter.hint)
    default = parameter.default
    theirs = [each for each in (default, *extras) if isinstance(each, FieldInfo)]
    may_be_omitted = parameter.nullable and all(each.is_required() for each in theirs)
    ours = Field(None if may_be_omitted else ..., alias=parameter.name, description=description)
    # Ours comes first, so that whatever the user's own `Field` says wins.
    hint = Annotated[hint, ours, *extras]
    return hint if default is EMPTY else (hint, default)


def has_schema(parameter: Parameter) -> bool:
    """Whether a model could write a value of this parameter's type."""
    try:
        TypedArguments("", [parameter], {})
    except ConfigurationError:
        return False
    return True


def invalid_arguments(tool: str, cause: str) -> ToolCallError:
    return ToolCallError(f"Invalid arguments for {tool}: {cause}")


def _validator_class(schema: Mapping[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators  # Slow to import, and few agents need it.

    return validators.validator_for(schema, default=Draft202012Validator)


def check_schema(tool: str, schema: Any) -> None:
    from jsonschema import SchemaError

    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise ConfigurationError(f"Tool {tool!r}: parameters must be a JSON Schema whose type is 'object'.")
    try:
        to_json(schema)
        _validator_class(schema).check_schema(schema)
    except SchemaError as error:
        raise ConfigurationError(
            f"Tool {tool!r}: parameters is not a valid JSON Schema at {error.json_path}: {error.message}"
        ) from None
    except ValueError as error:
        raise ConfigurationError(f"Tool {tool!r}: parameters is not JSON: {error}") from None


def validate_against(tool: str, schema: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check arguments against a ready schema. Nothing is coerced."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if "properties" in schema and not schema.keys() & _ADDS_PROPERTIES:
        schema = {"additionalProperties": False, **schema}
    # With a registry of its own, the validator never fetches a `$ref` from the network.
    validator = _validator_class(schema)(schema, registry=Registry())
    try:
        faults = list(islice(validator.iter_errors(arguments), 10))
    except Unresolvable as error:
        raise invalid_arguments(tool, f"its schema refers to {error.ref!r}, which is not in it") from None
    if faults:
        lines = [(".".join(map(str, f.absolute_path)), cut_middle(f.message, 200)) for f in faults]
        raise invalid_arguments(tool, "; ".join(": ".join(filter(None, line)) for line in lines))
    return deepcopy(dict(arguments))
