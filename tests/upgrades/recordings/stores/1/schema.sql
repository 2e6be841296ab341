CREATE TABLE meta (id TEXT, version INTEGER, oldest_reader INTEGER);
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
        
