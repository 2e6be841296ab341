"""A PostgreSQL address: what is asyncpg's, what is Perdure's own, and what is safe to show."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from perdure.errors import ConfigurationError

DEFAULT_SCHEMA, DEFAULT_POOL_SIZE = "perdure", 10


def malformed() -> ConfigurationError:
    """It quotes nothing: in a malformed address, any part may be a piece of the password."""
    return ConfigurationError(
        "The store address is not usable. Use postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode characters such as @ / ? # [ in the user and password."
    )


@dataclass(frozen=True)
class PostgresUrl:
    """`?schema=` and `?pool_size=` are Perdure's. Other parameters go to asyncpg in `dsn`."""

    dsn: str = field(repr=False)
    name: str
    schema: str
    pool_size: int

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise malformed() from None
        if "#" in url or url.count("@") != ("@" in parts.netloc):
            raise malformed()
        options = dict(pair.partition("=")[::2] for pair in parts.query.split("&") if pair)
        schema = options.pop("schema", DEFAULT_SCHEMA)
        pool_size = options.pop("pool_size", str(DEFAULT_POOL_SIZE))
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,49}", schema):
            raise ConfigurationError(
                "The store's schema must be up to 50 lower-case letters, digits and underscores, "
                "and not begin with a digit."
            )
        if not re.fullmatch(r"[1-9][0-9]{0,2}", pool_size):
            raise ConfigurationError("The store's pool_size must be a whole number from 1 to 999.")
        name = f"postgresql://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return cls(
            f"postgresql://{parts.netloc}{parts.path}?{'&'.join(map('='.join, options.items()))}",
            name if schema == DEFAULT_SCHEMA else f"{name}?schema={schema}",
            schema,
            int(pool_size),
        )
