-- What format 2 adds to schema.sql. A new buffer runs both; a format 1 buffer runs this one when it is opened.

ALTER TABLE receipts ADD COLUMN change TEXT;  -- NULL for an invoice, and for a sale stored under format 1.

CREATE TABLE shop (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    inn            TEXT,     -- Of the register that signed last.
    paused_through INTEGER,  -- Sales up to this sequence number do not reopen the shift.
    closing_totals BLOB      -- Read just before the last Z report, which resets the register's counters.
);
INSERT INTO shop (one, inn) SELECT 1, (
    SELECT json_extract(CAST(fiscal_doc AS TEXT), '$.inn') FROM receipts
    WHERE signer = 'register' AND fiscal_doc IS NOT NULL ORDER BY sequence DESC LIMIT 1
);

-- Rows are never deleted, so a key always returns the same result.
CREATE TABLE cash_moves (
    number         INTEGER PRIMARY KEY,
    key            TEXT NOT NULL UNIQUE,
    move           BLOB NOT NULL,
    requested_at   TEXT NOT NULL,
    after_sequence INTEGER NOT NULL,  -- The last sale that precedes it.
    state          TEXT NOT NULL DEFAULT 'buffered',
    intent         BLOB,
    cash_in_drawer TEXT,
    reason         TEXT,
    request_hash   TEXT NOT NULL,
    shift          TEXT,              -- The drive and the shift of its last intent.
    is_uploaded    INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX moves_by_hash ON cash_moves (request_hash);
CREATE INDEX moves_by_shift ON cash_moves (shift);
CREATE INDEX unsent_moves ON cash_moves (number) WHERE NOT is_uploaded;
CREATE INDEX unmoved ON cash_moves (number) WHERE state = 'buffered';

-- The boot of the computer in which the last sale was accepted.
CREATE TABLE boot (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    id             TEXT,
    boot_time      REAL,    -- On the clock that gave `sold_at` to the waiting sales after `after_sequence`.
    after_sequence INTEGER
);
INSERT INTO boot (one) VALUES (1);

-- The rest serves a buffer that was restored or lost.

-- The ID that a resent sale had here before the history supplied its first one.
ALTER TABLE receipts ADD COLUMN provisional_id TEXT;
CREATE INDEX provisional ON receipts (provisional_id) WHERE provisional_id IS NOT NULL;
-- While held: whether a row of `unexplained_documents` is the cause.
ALTER TABLE receipts ADD COLUMN is_matched INTEGER;

-- Another copy's signature of the invoice, which the cloud reports in place of this one.
ALTER TABLE invoices ADD COLUMN other_signature BLOB;

CREATE TABLE recovery (
    one              INTEGER PRIMARY KEY CHECK (one = 1),
    cursor           BLOB,  -- In the device's history. NULL until the first download.
    is_backup        INTEGER NOT NULL DEFAULT 0,
    loss_detected_at REAL,
    needs_download   INTEGER NOT NULL DEFAULT 0,
    id_key           TEXT,  -- Keys the hash that gives a receipt's ID. Set once, before the first upload.
    predecessor      BLOB,  -- What the checkpoint held about the buffer that was lost.
    first_document   BLOB,  -- The drive's last document before this device used it.
    search_start     BLOB,  -- The document after which the drive was searched, if earlier ones are unknown.
    search_limit     BLOB,  -- The document back to which that search is extended.
    skipped_pages    BLOB,  -- The pages of the history that precede `keep_days` and are yet to be downloaded.
    backfill_through INTEGER NOT NULL  -- Receipts up to this one were uploaded without a history entry.
);
INSERT INTO recovery (one, id_key, backfill_through) SELECT
    1,
    (SELECT id FROM installation WHERE owner IS NOT NULL),
    (SELECT coalesce(max(sequence), 0) FROM receipts WHERE synced_at IS NOT NULL);

-- History entries that another buffer, or a later state of this one, uploaded.
CREATE TABLE recovered_sales (
    request_hash TEXT PRIMARY KEY,
    entry        BLOB NOT NULL,
    drive_serial TEXT,
    number       INTEGER,
    signed_after BLOB  -- For an entry without a result: a document that precedes any that the sale has.
);
CREATE INDEX recovered_documents ON recovered_sales (drive_serial, number);
CREATE TABLE recovered_moves (
    request_hash TEXT PRIMARY KEY,
    shift        TEXT,
    entry        BLOB NOT NULL
);

-- The last link of a chain that is known from the cloud or the checkpoint. `invoices` may lack it.
CREATE TABLE chain_heads (
    unit TEXT PRIMARY KEY,
    icv  INTEGER NOT NULL,
    hash TEXT NOT NULL
);

CREATE TABLE unexplained_documents (
    drive_serial TEXT NOT NULL,
    number       INTEGER NOT NULL,
    total        TEXT NOT NULL,
    expires_at   REAL NOT NULL,  -- After this, it holds a sale only while it is among the drive's last.
    document     BLOB NOT NULL,
    PRIMARY KEY (drive_serial, number)
);
CREATE INDEX unexplained_totals ON unexplained_documents (total)
