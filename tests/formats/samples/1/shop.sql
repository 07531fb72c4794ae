PRAGMA user_version = 1;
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
    for_person  INTEGER,  -- While in doubt: whether asking the register again is of no use.
    likely_doc  BLOB,     -- While held: the receipt in the drive's archive that seems to be this sale.
    fiscal_doc  BLOB,
    reason      TEXT,
    paper       TEXT,
    ofd         TEXT,
    report_by   REAL,     -- When a sealed invoice is due at ZATCA.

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
INSERT INTO receipts VALUES (1, '4a947b67-4b74-41da-8f33-7cc0c8485bfb', 'signed', X'6D6338F7E33FE06584843AD15DBA9D92617A5CADFDE82187B2355F586123B1E8', 'POS-001', '2027-01-04T15:15:08.000117+03:00', '1799064908000-000000000', 'register', 'signed', NULL, NULL, NULL, CAST('{"fiscal_doc_number":3,"fiscal_sign":"2317607028","fiscal_datetime":"2027-01-04T15:15:00","fn_number":"9999078900000001","kkt_number":"0000000000017798","rn_kkt":"0000000001012345","inn":"1234567894","ofd_name":"Тестовый ОФД","shift_number":1,"receipt_number":1,"total":"240.00","qr_code_data":"t=20270104T1515&s=240.00&fn=9999078900000001&i=3&fp=2317607028&n=1"}' AS BLOB), NULL, 'printed', 'waiting', NULL, 'pending', 1, 0.0, 0, 0, NULL, NULL, NULL, NULL);
INSERT INTO receipts VALUES (2, 'dde3e960-8a04-44cd-84d9-9aebd922879d', 'refused', X'3ECC52241376D913B1D3DE0E13EA4E02B6848CECCAF33A495F0DA87299491B51', 'POS-001', '2027-01-04T15:15:08.100117+03:00', '1799064908100-000000000', 'register', 'refused', NULL, NULL, NULL, NULL, 'The register is not registered for the tax system patent.', NULL, NULL, NULL, 'pending', 1, 0.0, 0, 0, NULL, NULL, NULL, NULL);
INSERT INTO receipts VALUES (3, '69518499-ad80-42c4-b15a-9503997028b9', 'waiting', X'6D6338F7E33FE06584843AD15DBA9D92617A5CADFDE82187B2355F586123B1E8', 'POS-001', '2027-01-04T15:15:08.100117+03:00', '1799064908100-000000001', 'register', 'queued', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'pending', 0, 0.0, 0, 0, NULL, NULL, NULL, NULL);
CREATE TABLE invoices (
    id       TEXT NOT NULL,
    revision INTEGER NOT NULL,
    events   BLOB NOT NULL,
    sequence INTEGER UNIQUE,  -- This and the next three are NULL if the till's own checks rejected it.
    unit     TEXT,
    icv      INTEGER,
    hash     TEXT,
    heard    BLOB,            -- What the cloud last said of it.
    forked   INTEGER NOT NULL DEFAULT 0,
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
INSERT INTO events VALUES (1, 'receipt_added', '2027-01-04T15:15:08.000117+03:00', NULL);
INSERT INTO events VALUES (1, 'receipt_signed', '2027-01-04T15:15:08.100117+03:00', 'document 3');
INSERT INTO events VALUES (2, 'receipt_added', '2027-01-04T15:15:08.100117+03:00', NULL);
INSERT INTO events VALUES (2, 'receipt_refused', '2027-01-04T15:15:08.100117+03:00', 'The register is not registered for the tax system patent.');
INSERT INTO events VALUES (3, 'receipt_added', '2027-01-04T15:15:08.100117+03:00', NULL);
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
