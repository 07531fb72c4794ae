-- Format 2 of a host's database. migration.py also runs this file, so every statement must be idempotent.

CREATE TABLE IF NOT EXISTS intake (
    Id            TEXT NOT NULL UNIQUE,
    Tenant        TEXT NOT NULL,
    Digest        TEXT NOT NULL,
    -- Operators edit these two columns manually, and a typo must not hide a row from discovery.
    Status        TEXT NOT NULL CHECK (Status IN ('Unprocessed', 'InProgress', 'Pass', 'Fail')),
    LeaseUntilUtc TEXT CHECK (LeaseUntilUtc = '' OR LeaseUntilUtc GLOB '2[0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]*'),
    Version       INTEGER NOT NULL,
    ETag          INTEGER NOT NULL,
    Command       BLOB
);
CREATE INDEX IF NOT EXISTS open_rows ON intake (Tenant, coalesce(LeaseUntilUtc, ''))
    WHERE Status IN ('Unprocessed', 'InProgress');

CREATE TABLE IF NOT EXISTS commits (
    document TEXT NOT NULL,
    version  INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    events   BLOB NOT NULL,
    UNIQUE (document, version)
);

CREATE TABLE IF NOT EXISTS links (
    chain    TEXT NOT NULL,
    counter  INTEGER NOT NULL,
    document TEXT NOT NULL,
    revision INTEGER NOT NULL,
    hash     TEXT NOT NULL,
    link     BLOB NOT NULL,
    UNIQUE (chain, counter),
    UNIQUE (document, revision)
);

CREATE TABLE IF NOT EXISTS projections (
    id         TEXT NOT NULL UNIQUE,
    scope      TEXT NOT NULL,
    version    INTEGER NOT NULL,
    status     TEXT NOT NULL,
    number     TEXT NOT NULL,
    position   TEXT NOT NULL,
    state      TEXT NOT NULL,
    place      TEXT NOT NULL,
    tally      TEXT NOT NULL,
    hour       TEXT NOT NULL,
    fared      TEXT NOT NULL,
    open_since TEXT,
    open_due   TEXT,
    stuck_due  TEXT,
    outage     TEXT,
    summary    BLOB NOT NULL,
    format     INTEGER NOT NULL DEFAULT 1,
    search_key INTEGER,
    backdated  TEXT
);
CREATE INDEX IF NOT EXISTS by_position ON projections (scope, position);
CREATE INDEX IF NOT EXISTS by_status ON projections (scope, status, position);
CREATE INDEX IF NOT EXISTS by_number ON projections (scope, number);
CREATE INDEX IF NOT EXISTS by_place ON projections (scope, place, position);
CREATE UNIQUE INDEX IF NOT EXISTS by_search_key ON projections (search_key) WHERE search_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_backdated ON projections (scope, backdated) WHERE backdated IS NOT NULL;
CREATE INDEX IF NOT EXISTS outdated ON projections (scope, position) WHERE format < 2;
-- An accepted document is in none of these.
CREATE INDEX IF NOT EXISTS by_state ON projections (scope, state, position) WHERE state != 'accepted';
CREATE INDEX IF NOT EXISTS by_open_since ON projections (scope, open_since) WHERE open_since IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_open_due ON projections (scope, open_due) WHERE open_due IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_stuck_due ON projections (scope, stuck_due) WHERE stuck_due IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_outage ON projections (scope, outage) WHERE outage IS NOT NULL;

-- See search_index.py. The index stores neither the text nor the offsets of its tokens.
CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5(
    tokens, content = '', contentless_delete = 1, detail = none, tokenize = "ascii tokenchars '.'"
);
CREATE TABLE IF NOT EXISTS search_queue (key INTEGER PRIMARY KEY);
CREATE TRIGGER IF NOT EXISTS queue_inserted AFTER INSERT ON projections WHEN new.search_key NOT NULL BEGIN
    INSERT INTO search_queue VALUES (new.search_key) ON CONFLICT DO NOTHING;
END;
CREATE TRIGGER IF NOT EXISTS queue_deleted AFTER DELETE ON projections WHEN old.search_key NOT NULL BEGIN
    INSERT INTO search_queue VALUES (old.search_key) ON CONFLICT DO NOTHING;
END;
CREATE TRIGGER IF NOT EXISTS queue_updated AFTER UPDATE ON projections BEGIN
    INSERT INTO search_queue SELECT old.search_key WHERE old.search_key NOT NULL ON CONFLICT DO NOTHING;
    INSERT INTO search_queue SELECT new.search_key WHERE new.search_key NOT NULL ON CONFLICT DO NOTHING;
END;

CREATE TABLE IF NOT EXISTS tallies (
    scope     TEXT NOT NULL,
    tally     TEXT NOT NULL,
    documents INTEGER NOT NULL,
    PRIMARY KEY (scope, tally)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS hours (
    scope     TEXT NOT NULL,
    hour      TEXT NOT NULL,
    accepted  INTEGER NOT NULL,
    recovered INTEGER NOT NULL,
    pending   INTEGER NOT NULL,
    failed    INTEGER NOT NULL,
    PRIMARY KEY (scope, hour)
) WITHOUT ROWID;

-- Inserting into this view adds n to both counter tables. Triggers do so, which covers manual edits.
CREATE VIEW IF NOT EXISTS counting (scope, tally, hour, fared, n) AS SELECT '', '', '', '', 0 WHERE 0;
CREATE TRIGGER IF NOT EXISTS counts INSTEAD OF INSERT ON counting BEGIN
    INSERT INTO tallies VALUES (new.scope, new.tally, new.n)
    ON CONFLICT DO UPDATE SET documents = documents + excluded.documents;
    INSERT INTO hours VALUES (
        new.scope, new.hour, new.n * (new.fared = 'accepted'), new.n * (new.fared = 'recovered'),
        new.n * (new.fared = 'pending'), new.n * (new.fared = 'failed')
    ) ON CONFLICT DO UPDATE SET
        accepted = accepted + excluded.accepted, recovered = recovered + excluded.recovered,
        pending = pending + excluded.pending, failed = failed + excluded.failed;
END;
CREATE TRIGGER IF NOT EXISTS counts_in AFTER INSERT ON projections BEGIN
    INSERT INTO counting VALUES (new.scope, new.tally, new.hour, new.fared, 1);
END;
CREATE TRIGGER IF NOT EXISTS counts_out AFTER DELETE ON projections BEGIN
    INSERT INTO counting VALUES (old.scope, old.tally, old.hour, old.fared, -1);
END;
CREATE TRIGGER IF NOT EXISTS counts_again AFTER UPDATE ON projections
WHEN (old.scope, old.tally, old.hour, old.fared) != (new.scope, new.tally, new.hour, new.fared) BEGIN
    INSERT INTO counting VALUES (old.scope, old.tally, old.hour, old.fared, -1);
    INSERT INTO counting VALUES (new.scope, new.tally, new.hour, new.fared, 1);
END;

CREATE TABLE IF NOT EXISTS records (
    kind  TEXT NOT NULL,
    key   TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (kind, key)
) WITHOUT ROWID
;
-- Names the checkpoint. See positions.py.
INSERT INTO records SELECT 'store', 'id', CAST(lower(hex(randomblob(8))) AS BLOB)
WHERE NOT EXISTS (SELECT 1 FROM records)
