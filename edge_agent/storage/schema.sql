-- Format 1 of an agent's buffer, which format_2.sql extends. Times that are compared are Unix seconds.

CREATE TABLE installation (
    id      TEXT NOT NULL,
    sandbox INTEGER NOT NULL,
    owner   BLOB  -- Its tenant, environment and device. Set once, before the first upload.
);

-- The last reconciled register position: no queued sale was signed as this document or an earlier one.
CREATE TABLE register (
    one           INTEGER PRIMARY KEY CHECK (one = 1),
    drive_serial  TEXT NOT NULL,
    last_document INTEGER NOT NULL,
    shift_number  INTEGER NOT NULL,
    last_receipt  INTEGER NOT NULL
);

-- Rows are never deleted, so `sequence` has no gaps and a key always returns the same receipt.
CREATE TABLE receipts (
    sequence    INTEGER PRIMARY KEY,
    id          TEXT NOT NULL UNIQUE,
    key         TEXT NOT NULL UNIQUE,
    digest      BLOB NOT NULL,
    till        TEXT NOT NULL,
    sold_at     TEXT NOT NULL,
    hlc         TEXT NOT NULL,
    signer      TEXT NOT NULL,

    fiscal      TEXT NOT NULL DEFAULT 'queued',
    intent      BLOB,
    for_person  INTEGER,  -- While in doubt: whether an operator must decide, as the register cannot.
    likely_doc  BLOB,     -- While held: the receipt in the drive's archive that seems to be this sale.
    fiscal_doc  BLOB,
    reason      TEXT,
    paper       TEXT,
    ofd         TEXT,
    report_by   REAL,     -- The deadline for reporting a signed invoice to ZATCA.

    upload      TEXT NOT NULL DEFAULT 'pending',
    revision    INTEGER NOT NULL DEFAULT 0,
    due         REAL DEFAULT 0,
    waits       INTEGER NOT NULL DEFAULT 0,
    attempts    INTEGER NOT NULL DEFAULT 0,
    failed_at   REAL,
    last_error  TEXT,
    synced_at   REAL,
    server_time TEXT
);
CREATE INDEX unsigned ON receipts (fiscal, signer) WHERE fiscal != 'signed';
CREATE INDEX unwanted ON receipts (sequence) WHERE fiscal = 'signed' AND signer = 'cloud' AND reason IS NOT NULL;
CREATE INDEX closing ON receipts (sequence) WHERE intent IS NOT NULL;
CREATE INDEX unprinted ON receipts (sequence) WHERE paper = 'pending';
CREATE INDEX unacknowledged ON receipts (sequence) WHERE ofd = 'waiting';
CREATE INDEX unreported ON receipts (report_by) WHERE signer = 'till' AND fiscal IN ('sealed', 'refused');
CREATE INDEX unsynced ON receipts (upload) WHERE upload != 'synced';
CREATE INDEX scheduled ON receipts (due) WHERE due IS NOT NULL;

-- An edge unit's invoices, one row per revision. Rows are never deleted: the signed ones form its chain.
CREATE TABLE invoices (
    id       TEXT NOT NULL,
    revision INTEGER NOT NULL,
    events   BLOB NOT NULL,
    sequence INTEGER UNIQUE,  -- This and the next three are NULL if local validation rejected it.
    unit     TEXT,
    icv      INTEGER,
    hash     TEXT,
    heard    BLOB,            -- The latest invoice view received from the cloud.
    forked   INTEGER NOT NULL DEFAULT 0,
    UNIQUE (id, revision),
    UNIQUE (unit, icv)
);
CREATE INDEX forks ON invoices (unit) WHERE forked;

-- `sales` and `events` are pruned after `keep_days`.
CREATE TABLE sales (
    sequence INTEGER PRIMARY KEY,
    sale     BLOB NOT NULL
);
CREATE TABLE events (
    sequence INTEGER NOT NULL,
    type     TEXT NOT NULL,
    at       TEXT NOT NULL,
    detail   TEXT
);
CREATE INDEX events_of ON events (sequence);

-- Maintained by triggers, so status and metrics need no table scan and include other processes' changes.
CREATE TABLE counts (
    till   TEXT NOT NULL,
    fiscal TEXT NOT NULL,
    upload TEXT NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (till, fiscal, upload)
) WITHOUT ROWID;

CREATE TRIGGER count_new AFTER INSERT ON receipts BEGIN
    INSERT INTO counts VALUES (new.till, new.fiscal, new.upload, 1)
        ON CONFLICT (till, fiscal, upload) DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER count_changed AFTER UPDATE OF fiscal, upload ON receipts BEGIN
    UPDATE counts SET count = count - 1 WHERE (till, fiscal, upload) = (old.till, old.fiscal, old.upload);
    INSERT INTO counts VALUES (new.till, new.fiscal, new.upload, 1)
        ON CONFLICT (till, fiscal, upload) DO UPDATE SET count = count + 1;
END
