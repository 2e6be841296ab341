"""The tables, and forward migrations between their versions."""

import secrets
from typing import NamedTuple

from perdure.errors import WrongStoreError
from perdure.store.database import Tx


class Migration(NamedTuple):
    """`oldest_reader` is the lowest schema version whose code still works after it."""

    sql: str
    oldest_reader: int


# JSON is kept as text: it holds NUL as an escape, which PostgreSQL's jsonb would refuse.
MIGRATIONS = [
    Migration(
        """
        CREATE TABLE agents (name TEXT PRIMARY KEY, info TEXT NOT NULL, seen_at DOUBLE PRECISION NOT NULL);

        CREATE TABLE sessions (
            uid TEXT PRIMARY KEY,
            root TEXT NOT NULL,
            tenant_id TEXT NOT NULL,
            user_id TEXT NOT NULL,
            id TEXT,
            agent TEXT NOT NULL,
            seq BIGINT NOT NULL DEFAULT 0,
            epoch BIGINT NOT NULL DEFAULT 0,
            writer TEXT,
            stopping INTEGER NOT NULL DEFAULT 0,
            deleted INTEGER NOT NULL DEFAULT 0,
            created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL,
            check_at DOUBLE PRECISION,
            head TEXT NOT NULL
        );
        CREATE UNIQUE INDEX sessions_by_id ON sessions (tenant_id, user_id, id);
        CREATE INDEX sessions_by_age ON sessions (tenant_id, user_id, created_at, uid);
        CREATE INDEX sessions_by_agent ON sessions (agent, created_at) WHERE check_at IS NULL;
        CREATE INDEX sessions_by_root ON sessions (root);
        CREATE INDEX sessions_to_check ON sessions (check_at) WHERE check_at IS NOT NULL;

        CREATE TABLE entries (
            session TEXT NOT NULL,
            seq BIGINT NOT NULL,
            kind TEXT NOT NULL,
            turn TEXT NOT NULL,
            agent TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (session, seq)
        );

        CREATE TABLE turns (
            session TEXT NOT NULL,
            id TEXT NOT NULL,
            ticket BIGINT NOT NULL,
            steers TEXT,
            joined TEXT,
            first_seq BIGINT,
            run_seq BIGINT,
            terms TEXT NOT NULL,
            dynamic_context TEXT,
            task TEXT,
            PRIMARY KEY (session, id)
        );
        CREATE INDEX turns_queued ON turns (session, ticket) WHERE first_seq IS NULL;

        CREATE TABLE calls (
            root TEXT NOT NULL,
            id TEXT NOT NULL,
            session TEXT NOT NULL,
            step BIGINT NOT NULL,
            place INTEGER NOT NULL,
            state TEXT NOT NULL,
            claim TEXT,
            beat BIGINT NOT NULL DEFAULT 0,
            attempts INTEGER NOT NULL DEFAULT 0,
            failures INTEGER NOT NULL DEFAULT 0,
            approval TEXT,
            result_seq BIGINT,
            name TEXT NOT NULL,
            effects TEXT,
            arguments TEXT NOT NULL,
            PRIMARY KEY (root, id)
        );
        CREATE INDEX calls_by_step ON calls (session, step, place);
        CREATE INDEX calls_claimed ON calls (claim) WHERE state = 'running';

        CREATE TABLE states (session TEXT PRIMARY KEY, body TEXT NOT NULL);

        CREATE TABLE approvals (
            id TEXT PRIMARY KEY,
            root TEXT NOT NULL,
            session TEXT NOT NULL,
            tenant_id TEXT NOT NULL,
            user_id TEXT NOT NULL,
            session_id TEXT NOT NULL,
            call_id TEXT NOT NULL,
            role TEXT,
            status TEXT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            body TEXT NOT NULL
        );
        CREATE INDEX approvals_by_call ON approvals (tenant_id, session_id, call_id);
        CREATE INDEX approvals_by_root ON approvals (root);
        CREATE INDEX approvals_pending ON approvals (tenant_id, created_at, id) WHERE status = 'pending'
        """,
        oldest_reader=1,
    ),
]


async def migrate(tx: Tx) -> str:
    """Bring the schema up to date, and return the store's id."""
    await tx.lock_schema()
    await tx.run("CREATE TABLE IF NOT EXISTS meta (id TEXT, version INTEGER, oldest_reader INTEGER)")
    row = await tx.one("SELECT id, version, oldest_reader FROM meta")
    if row is None:
        row = secrets.token_hex(6), 0, 0
        await tx.run("INSERT INTO meta VALUES ($1, $2, $3)", *row)
    store_id, version, oldest_reader = row
    if oldest_reader > len(MIGRATIONS):
        raise WrongStoreError(
            f"The store has schema version {version}, and this Perdure reads up to {len(MIGRATIONS)}. "
            "Upgrade Perdure."
        )
    for number, migration in enumerate(MIGRATIONS[version:], version + 1):
        for statement in migration.sql.split(";"):
            await tx.run(statement)
        await tx.run("UPDATE meta SET version = $1, oldest_reader = $2", number, migration.oldest_reader)
    return str(store_id)
