"""Who owns a session and on whose behalf its tools run."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from pydantic import GetPydanticSchema

from perdure.errors import InvalidInputError

MAX_ID_CHARS = 256

# Any collection is accepted, and kept as a tuple.
Names = Annotated[Collection[str], GetPydanticSchema(lambda _, schema_of: schema_of(tuple[str, ...]))]


def checked_id(what: str, value: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidInputError(f"The {what} must be a string that is not empty.")
    if len(value) > MAX_ID_CHARS:
        raise InvalidInputError(f"The {what} has {len(value)} characters. The limit is {MAX_ID_CHARS}.")
    if any(char < " " or "\x7f" <= char <= "\x9f" or "\ud800" <= char <= "\udfff" for char in value):
        raise InvalidInputError(f"The {what} {value!a} holds a control character or a lone surrogate.")
    return value


@dataclass(frozen=True)
class Principal:
    """A user in a tenant. With neither id, it is the default owner."""

    tenant_id: str | None = None
    user_id: str | None = None
    roles: Names = ()
    scopes: Names = ()

    def __post_init__(self) -> None:
        for what, value in (("tenant_id", self.tenant_id), ("user_id", self.user_id)):
            if value is not None:
                checked_id(what, value)
        for what, names in (("roles", self.roles), ("scopes", self.scopes)):
            if isinstance(names, str) or not isinstance(names, Collection):
                raise InvalidInputError(f"The {what} must be a list of names: {names!r}.")
            object.__setattr__(self, what, tuple(checked_id(what[:-1], name) for name in names))

    @property
    def owner(self) -> tuple[str, str]:
        """The tenant and user as the store keys them. No real id is empty, so the two never clash."""
        return self.tenant_id or "", self.user_id or ""
