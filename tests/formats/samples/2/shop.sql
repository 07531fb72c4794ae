PRAGMA user_version = 2;
CREATE TABLE installation (
    id      TEXT NOT NULL,
    sandbox INTEGER NOT NULL,
    owner   BLOB  -- Its tenant, environment and device. Set once, before the first upload.
);
INSERT INTO installation VALUES ('cd613e30-d8f1-4adf-91b7-584a2265b1f5', 1, NULL);
CREATE TABLE register (
    one           INTEGER PRIMARY KEY CHECK (one = 1),
    drive_serial  TEXT NOT NULL,
    last_document INTEGER NOT NULL,
    shift_number  INTEGER NOT NULL,
    last_receipt  INTEGER NOT NULL
);
INSERT INTO register VALUES (1, '9999078900000001', 3, 1, 1);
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
, change TEXT, provisional_id TEXT, is_matched INTEGER);
INSERT INTO receipts VALUES (1, '4a947b67-4b74-41da-8f33-7cc0c8485bfb', 'signed', X'6D6338F7E33FE06584843AD15DBA9D92617A5CADFDE82187B2355F586123B1E8', 'POS-001', '2027-01-08T20:01:41.074849+03:00', '1799427701074-000000000', 'register', 'signed', NULL, NULL, NULL, CAST('{"fiscal_doc_number":3,"fiscal_sign":"2186326684","fiscal_datetime":"2027-01-08T20:01:00","fn_number":"9999078900000001","kkt_number":"0000000000017798","rn_kkt":"0000000001012345","inn":"1234567894","ofd_name":"Тестовый ОФД","shift_number":1,"receipt_number":1,"total":"240.00","qr_code_data":"t=20270108T2001&s=240.00&fn=9999078900000001&i=3&fp=2186326684&n=1"}' AS BLOB), NULL, 'printed', 'acknowledged', NULL, 'pending', 2, 0.0, 0, 0, NULL, NULL, NULL, NULL, '0.00', NULL, NULL);
INSERT INTO receipts VALUES (2, 'dde3e960-8a04-44cd-84d9-9aebd922879d', 'refused', X'3ECC52241376D913B1D3DE0E13EA4E02B6848CECCAF33A495F0DA87299491B51', 'POS-001', '2027-01-08T20:01:41.174849+03:00', '1799427701174-000000000', 'register', 'refused', NULL, NULL, NULL, NULL, 'The register is not registered for the tax system patent.', NULL, NULL, NULL, 'pending', 1, 0.0, 0, 0, NULL, NULL, NULL, NULL, '0.00', NULL, NULL);
INSERT INTO receipts VALUES (3, '69518499-ad80-42c4-b15a-9503997028b9', 'waiting', X'6D6338F7E33FE06584843AD15DBA9D92617A5CADFDE82187B2355F586123B1E8', 'POS-001', '2027-01-08T20:01:41.174849+03:00', '1799427701174-000000001', 'register', 'queued', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'pending', 0, 0.0, 0, 0, NULL, NULL, NULL, NULL, '0.00', NULL, NULL);
CREATE TABLE invoices (
    id       TEXT NOT NULL,
    revision INTEGER NOT NULL,
    events   BLOB NOT NULL,
    sequence INTEGER UNIQUE,  -- This and the next three are NULL if local validation rejected it.
    unit     TEXT,
    icv      INTEGER,
    hash     TEXT,
    heard    BLOB,            -- The latest invoice view received from the cloud.
    forked   INTEGER NOT NULL DEFAULT 0, other_signature BLOB,
    UNIQUE (id, revision),
    UNIQUE (unit, icv)
);
CREATE TABLE sales (
    sequence INTEGER PRIMARY KEY,
    sale     BLOB NOT NULL
);
INSERT INTO sales VALUES (1, CAST('{"pos_id":"POS-001","type":"sale","tax_system":"osn","items":[{"name":"Чай","price":"120.00","quantity":"2","total":"240.00","vat_rate":"22","measure":"piece","payment_method":"full_payment","payment_object":1}],"payments":[{"type":"card","amount":"240.00"}]}' AS BLOB));
INSERT INTO sales VALUES (2, CAST('{"pos_id":"POS-001","type":"sale","tax_system":"patent","items":[{"name":"Чай","price":"120.00","quantity":"2","total":"240.00","vat_rate":"22","measure":"piece","payment_method":"full_payment","payment_object":1}],"payments":[{"type":"card","amount":"240.00"}]}' AS BLOB));
INSERT INTO sales VALUES (3, CAST('{"pos_id":"POS-001","type":"sale","tax_system":"osn","items":[{"name":"Чай","price":"120.00","quantity":"2","total":"240.00","vat_rate":"22","measure":"piece","payment_method":"full_payment","payment_object":1}],"payments":[{"type":"card","amount":"240.00"}]}' AS BLOB));
CREATE TABLE events (
    sequence INTEGER NOT NULL,
    type     TEXT NOT NULL,
    at       TEXT NOT NULL,
    detail   TEXT
);
INSERT INTO events VALUES (1, 'receipt_added', '2027-01-08T20:01:41.074849+03:00', 'The Idempotency-Key is stored exactly as sent.');
INSERT INTO events VALUES (1, 'receipt_signed', '2027-01-08T20:01:41.174849+03:00', 'document 3');
INSERT INTO events VALUES (2, 'receipt_added', '2027-01-08T20:01:41.174849+03:00', 'The Idempotency-Key is stored exactly as sent.');
INSERT INTO events VALUES (2, 'receipt_refused', '2027-01-08T20:01:41.174849+03:00', 'The register is not registered for the tax system patent.');
INSERT INTO events VALUES (3, 'receipt_added', '2027-01-08T20:01:41.174849+03:00', 'The Idempotency-Key is stored exactly as sent.');
CREATE TABLE counts (
    till   TEXT NOT NULL,
    fiscal TEXT NOT NULL,
    upload TEXT NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (till, fiscal, upload)
) WITHOUT ROWID;
INSERT INTO counts VALUES ('POS-001', 'queued', 'pending', 1);
INSERT INTO counts VALUES ('POS-001', 'refused', 'pending', 1);
INSERT INTO counts VALUES ('POS-001', 'signed', 'pending', 1);
CREATE TABLE shop (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    inn            TEXT,     -- Of the register that signed last.
    paused_through INTEGER,  -- Sales up to this sequence number do not reopen the shift.
    closing_totals BLOB      -- Read just before the last Z report, which resets the register's counters.
);
INSERT INTO shop VALUES (1, '1234567894', NULL, NULL);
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
INSERT INTO cash_moves VALUES (1, 'deposit', CAST('{"direction":"cash_in","amount":"500.00","cashier":null}' AS BLOB), '2027-01-08T20:01:41.174849+03:00', 2, 'recorded', NULL, '100500.00', NULL, 'aeac36665840ad7d98798410a06ff7e2', '9999078900000001:1', 0);
CREATE TABLE boot (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    id             TEXT,
    boot_time      REAL,    -- On the clock that gave `sold_at` to the waiting sales after `after_sequence`.
    after_sequence INTEGER
);
INSERT INTO boot VALUES (1, NULL, NULL, NULL);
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
INSERT INTO recovery VALUES (1, NULL, 0, NULL, 0, NULL, NULL, X'5B2239393939303738393030303030303031222C315D', X'5B2239393939303738393030303030303031222C305D', NULL, NULL, 0);
CREATE TABLE recovered_sales (
    request_hash TEXT PRIMARY KEY,
    entry        BLOB NOT NULL,
    drive_serial TEXT,
    number       INTEGER,
    signed_after BLOB  -- For an entry without a result: a document that precedes any that the sale has.
);
CREATE TABLE recovered_moves (
    request_hash TEXT PRIMARY KEY,
    shift        TEXT,
    entry        BLOB NOT NULL
);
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
CREATE INDEX unsigned ON receipts (fiscal, signer) WHERE fiscal != 'signed';
CREATE INDEX unwanted ON receipts (sequence) WHERE fiscal = 'signed' AND signer = 'cloud' AND reason IS NOT NULL;
CREATE INDEX closing ON receipts (sequence) WHERE intent IS NOT NULL;
CREATE INDEX unprinted ON receipts (sequence) WHERE paper = 'pending';
CREATE INDEX unacknowledged ON receipts (sequence) WHERE ofd = 'waiting';
CREATE INDEX unreported ON receipts (report_by) WHERE signer = 'till' AND fiscal IN ('sealed', 'refused');
CREATE INDEX unsynced ON receipts (upload) WHERE upload != 'synced';
CREATE INDEX scheduled ON receipts (due) WHERE due IS NOT NULL;
CREATE INDEX forks ON invoices (unit) WHERE forked;
CREATE INDEX events_of ON events (sequence);
CREATE TRIGGER count_new AFTER INSERT ON receipts BEGIN
    INSERT INTO counts VALUES (new.till, new.fiscal, new.upload, 1)
        ON CONFLICT (till, fiscal, upload) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER count_changed AFTER UPDATE OF fiscal, upload ON receipts BEGIN
    UPDATE counts SET count = count - 1 WHERE (till, fiscal, upload) = (old.till, old.fiscal, old.upload);
    INSERT INTO counts VALUES (new.till, new.fiscal, new.upload, 1)
        ON CONFLICT (till, fiscal, upload) DO UPDATE SET count = count + 1;
END;
CREATE INDEX moves_by_hash ON cash_moves (request_hash);
CREATE INDEX moves_by_shift ON cash_moves (shift);
CREATE INDEX unsent_moves ON cash_moves (number) WHERE NOT is_uploaded;
CREATE INDEX unmoved ON cash_moves (number) WHERE state = 'buffered';
CREATE INDEX provisional ON receipts (provisional_id) WHERE provisional_id IS NOT NULL;
CREATE INDEX recovered_documents ON recovered_sales (drive_serial, number);
CREATE INDEX unexplained_totals ON unexplained_documents (total)
;
