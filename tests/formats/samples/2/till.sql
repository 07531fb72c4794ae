PRAGMA user_version = 2;
CREATE TABLE installation (
    id      TEXT NOT NULL,
    sandbox INTEGER NOT NULL,
    owner   BLOB  -- Its tenant, environment and device. Set once, before the first upload.
);
INSERT INTO installation VALUES ('0b8cdc2a-cba5-411f-9d75-e4c5bd49a388', 1, CAST('{"tenant":"sandbox-1","environment":"SANDBOX","device":"till-1"}' AS BLOB));
CREATE TABLE register (
    one           INTEGER PRIMARY KEY CHECK (one = 1),
    drive_serial  TEXT NOT NULL,
    last_document INTEGER NOT NULL,
    shift_number  INTEGER NOT NULL,
    last_receipt  INTEGER NOT NULL
);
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
INSERT INTO receipts VALUES (1, '8c23a4ed-5c43-4a39-a73d-c454819eae9a', 'invoice 36083e25-eb6b-555f-91f5-d792ca73e423 1', X'', 'till-1', '2027-01-08T17:01:41.625406+00:00', '1799427701625-000000000', 'till', 'sealed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1799513794.0, 'pending', 0, 0.0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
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
INSERT INTO invoices VALUES ('36083e25-eb6b-555f-91f5-d792ca73e423', 1, CAST('[{"type":"workflow.request.discovered.v1","tenant":"sandbox-1","environment":"SANDBOX","kind":"invoice","route":"zatca.till","content":{"request":"","digest":"11f6f0e0383b933d73e019f9402b9790fa4075c106a44a99bea73be20509c37e","number":"SEALED","issued_at":"2027-01-08T19:56:34+03:00","facts":{"mode":"PHASE_2","invoice_type":"388","subtype":"simplified","supply_date":"2027-01-08"}},"at":"2027-01-08T17:01:41.624614Z"},{"type":"workflow.submission.prepared.v1","payload":"","account":"7f3c50a088ed815237b9f647bfae781d","facts":{"unit":"till-1","total_tax_exclusive":"700.00","total_tax_amount":"105.00","total_amount":"805.00","payable_amount":"805.00","currency":"SAR","tax_breakdown":[{"rate":"15%","taxable":"700.00","tax":"105.00","prepaid_taxable":"0.00","prepaid_tax":"0.00"}],"uuid":"bb951b6b-7ff2-4859-b64c-c7d5d624f247","icv":1,"hash":"peuHwtSSuMEmgnfE6rkXkmHxSLbAOxuAU5SpSG9Oj7I=","qr":"ASTYtNix2YPYqSDYp9mE2YXYq9in2YQg2YTZhNiq2KzYp9ix2KkCDzM5OTk5OTk5OTkwMDAwMwMTMjAyNy0wMS0wOFQxOTo1NjozNAQGODA1LjAwBQYxMDUuMDAGLHBldUh3dFNTdU1FbWduZkU2cmtYa21IeFNMYkFPeHVBVTVTcFNHOU9qN0k9B2BNRVFDSUM5SytZNTEzMkZIdkFLTEtKK2dOZnRMYTZaNzFEaHU0dHl1R0dxc3Bsd05BaUJZY0FiSWdPVE5lNXI3dk0yN2ZMclZCRXNQRjdvUllQQUZSaFJZY1pzNGhBPT0IWDBWMBAGByqGSM49AgEGBSuBBAAKA0IABBDGxbUhZBmq+30twzQ+g+1GJ7/DmGL3db/mgTE8yJtjVL+zM39clYS5dIsXzIK9d71S0BZ1jJo0u5uk8CjHwFAJSDBGAiEA6KQR0v2Jxc/dNRFNn7CkWQxsa8So4IMESY+N2NjflOICIQD7B/3VBu6erPXky1AYmfZ8RvL1IXvj7HgQi+8KMUXuww==","till":"till-1"},"at":"2027-01-08T17:01:41.624614Z"}]' AS BLOB), 1, '7f3c50a088ed815237b9f647bfae781d', 1, 'peuHwtSSuMEmgnfE6rkXkmHxSLbAOxuAU5SpSG9Oj7I=', NULL, 0, NULL);
INSERT INTO invoices VALUES ('c4fe2a7f-9b45-5b76-91c4-6143db0acc4f', 1, CAST('[{"type":"workflow.request.discovered.v1","tenant":"sandbox-1","environment":"SANDBOX","kind":"invoice","route":"zatca.till","content":{"request":"{\"invoice_number\": \"WRONG\", \"invoice_date\": \"2027-01-08T16:56:34+00:00\", \"line_items\": [{\"name\": \"Office chair\", \"quantity\": 2, \"unit_price\": \"350.00\", \"tax_rate\": 15}], \"total_amount\": \"1.00\"}","digest":"80bf3c3e2c64284189231ac93b2ef02ce82d41d1dbbcfcac1b9b9b3abe2b7988","number":"WRONG","issued_at":"2027-01-08T19:56:34+03:00","facts":{"mode":"PHASE_2","invoice_type":"388","subtype":"simplified","supply_date":"2027-01-08"}},"at":"2027-01-08T17:01:41.643907Z"},{"type":"workflow.job.terminal.v1","revision":1,"outcome":"rejected","errors":[{"code":"BR-CO-15","message":"The lines give 805.00, not 1. VAT is rounded once for each rate.","field":"total_amount"}],"at":"2027-01-08T17:01:41.643907Z"},{"type":"workflow.request.completed.v1","outcome":"rejected","at":"2027-01-08T17:01:41.643907Z"}]' AS BLOB), NULL, NULL, NULL, NULL, NULL, 0, NULL);
CREATE TABLE sales (
    sequence INTEGER PRIMARY KEY,
    sale     BLOB NOT NULL
);
INSERT INTO sales VALUES (1, CAST('{"unit":"7f3c50a088ed815237b9f647bfae781d","icv":1,"uuid":"bb951b6b-7ff2-4859-b64c-c7d5d624f247","hash":"peuHwtSSuMEmgnfE6rkXkmHxSLbAOxuAU5SpSG9Oj7I=","first_hash":"peuHwtSSuMEmgnfE6rkXkmHxSLbAOxuAU5SpSG9Oj7I=","issued_at":"2027-01-08T19:56:34+03:00","request":"{\"invoice_number\": \"SEALED\", \"invoice_date\": \"2027-01-08T16:56:34+00:00\", \"line_items\": [{\"name\": \"Office chair\", \"quantity\": 2, \"unit_price\": \"350.00\", \"tax_rate\": 15}]}","xml":"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Invoice xmlns=\"urn:oasis:names:specification:ubl:schema:xsd:Invoice-2\" xmlns:cac=\"urn:oasis:names:specification:ubl:schema:xsd:CommonAggregateComponents-2\" xmlns:cbc=\"urn:oasis:names:specification:ubl:schema:xsd:CommonBasicComponents-2\" xmlns:ext=\"urn:oasis:names:specification:ubl:schema:xsd:CommonExtensionComponents-2\"><ext:UBLExtensions><ext:UBLExtension><ext:ExtensionURI>urn:oasis:names:specification:ubl:dsig:enveloped:xades</ext:ExtensionURI><ext:ExtensionContent><sig:UBLDocumentSignatures xmlns:sig=\"urn:oasis:names:specification:ubl:schema:xsd:CommonSignatureComponents-2\" xmlns:sac=\"urn:oasis:names:specification:ubl:schema:xsd:SignatureAggregateComponents-2\" xmlns:sbc=\"urn:oasis:names:specification:ubl:schema:xsd:SignatureBasicComponents-2\"><sac:SignatureInformation><cbc:ID>urn:oasis:names:specification:ubl:signature:1</cbc:ID><sbc:ReferencedSignatureID>urn:oasis:names:specification:ubl:signature:Invoice</sbc:ReferencedSignatureID><ds:Signature xmlns:ds=\"http://www.w3.org/2000/09/xmldsig#\" Id=\"signature\"><ds:SignedInfo><ds:CanonicalizationMethod Algorithm=\"http://www.w3.org/2006/12/xml-c14n11\"/><ds:SignatureMethod Algorithm=\"http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha256\"/><ds:Reference Id=\"invoiceSignedData\" URI=\"\"><ds:Transforms><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::ext:UBLExtensions)</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::cac:Signature)</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::cac:AdditionalDocumentReference[cbc:ID=''QR''])</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/2006/12/xml-c14n11\"/></ds:Transforms><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>peuHwtSSuMEmgnfE6rkXkmHxSLbAOxuAU5SpSG9Oj7I=</ds:DigestValue></ds:Reference><ds:Reference Type=\"http://www.w3.org/2000/09/xmldsig#SignatureProperties\" URI=\"#xadesSignedProperties\"><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>YmJjZjI2OWZhZDk1ODI4NzIwMjdmNTgxMTI5NzZjNGJkMmYwYTZmNzRkMjY5ODMzMWE1YzU1YTQ4MjY1MmQ4Mw==</ds:DigestValue></ds:Reference></ds:SignedInfo><ds:SignatureValue>MEQCIC9K+Y5132FHvAKLKJ+gNftLa6Z71Dhu4tyuGGqsplwNAiBYcAbIgOTNe5r7vM27fLrVBEsPF7oRYPAFRhRYcZs4hA==</ds:SignatureValue><ds:KeyInfo><ds:X509Data><ds:X509Certificate>MIICqjCCAk+gAwIBAgITEQ1Gs2O/u3bd4eP9W4HI39nkGTAKBggqhkjOPQQDAjBUMRcwFQYKCZImiZPyLGQBGRYHaW52YWxpZDEZMBcGCgmSJomT8ixkARkWCXNpbXVsYXRvcjEeMBwGA1UEAwwVU0lNVUxBVEVELUVJTlZPSUNFLUNBMB4XDTI3MDEwODE2NTE0MVoXDTMyMDEwODE3MDE0MVowbjELMAkGA1UEBhMCU0ExDzANBgNVBAsMBnRpbGwtMTEtMCsGA1UECgwk2LTYsdmD2Kkg2KfZhNmF2KvYp9mEINmE2YTYqtis2KfYsdipMR8wHQYDVQQDDBZ0aWxsLTEtMzk5OTk5OTk5OTAwMDAzMFYwEAYHKoZIzj0CAQYFK4EEAAoDQgAEEMbFtSFkGar7fS3DND6D7UYnv8OYYvd1v+aBMTzIm2NUv7Mzf1yVhLl0ixfMgr13vVLQFnWMmjS7m6TwKMfAUKOB6DCB5TCB4gYDVR0RBIHaMIHXpIHUMIHRMT4wPAYDVQQEDDUxLWZpc2NhbGZsb3d8Mi1FR1N8My00Y2UzN2I1MjIyNDc0YzY5YTRmYWI1ZjBhZjVjNjRhYjEfMB0GCgmSJomT8ixkAQEMDzM5OTk5OTk5OTkwMDAwMzENMAsGA1UEDAwEMDEwMDFDMEEGA1UEGgw6NzQyMSDYt9ix2YrZgiDYp9mE2YXZhNmDINi52KjYryDYp9mE2LnYstmK2LIsINin2YTYsdmK2KfYtjEaMBgGA1UEDwwRU3VwcGx5IGFjdGl2aXRpZXMwCgYIKoZIzj0EAwIDSQAwRgIhAOikEdL9icXP3TURTZ+wpFkMbGvEqOCDBEmPjdjY35TiAiEA+wf91Qbunqz15MtQGJn2fEby9SF74+x4EIvvCjFF7sM=</ds:X509Certificate></ds:X509Data></ds:KeyInfo><ds:Object><xades:QualifyingProperties xmlns:xades=\"http://uri.etsi.org/01903/v1.3.2#\" Target=\"signature\"><xades:SignedProperties Id=\"xadesSignedProperties\"><xades:SignedSignatureProperties><xades:SigningTime>2027-01-08T20:01:41</xades:SigningTime><xades:SigningCertificate><xades:Cert><xades:CertDigest><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>MWU5NzAwMzIxZmU0NjczMWM0NTRiYjZkODc0NzEyNmU0YzlmMWYwZmI5Y2NlMzE2ZjJmNmM4MzVlNGNmZDM4Ng==</ds:DigestValue></xades:CertDigest><xades:IssuerSerial><ds:X509IssuerName>CN=SIMULATED-EINVOICE-CA, DC=simulator, DC=invalid</ds:X509IssuerName><ds:X509SerialNumber>380269186307555369488003082218591912074011673</ds:X509SerialNumber></xades:IssuerSerial></xades:Cert></xades:SigningCertificate></xades:SignedSignatureProperties></xades:SignedProperties></xades:QualifyingProperties></ds:Object></ds:Signature></sac:SignatureInformation></sig:UBLDocumentSignatures></ext:ExtensionContent></ext:UBLExtension></ext:UBLExtensions><cbc:ProfileID>reporting:1.0</cbc:ProfileID><cbc:ID>SEALED</cbc:ID><cbc:UUID>bb951b6b-7ff2-4859-b64c-c7d5d624f247</cbc:UUID><cbc:IssueDate>2027-01-08</cbc:IssueDate><cbc:IssueTime>19:56:34</cbc:IssueTime><cbc:InvoiceTypeCode name=\"0200000\">388</cbc:InvoiceTypeCode><cbc:DocumentCurrencyCode>SAR</cbc:DocumentCurrencyCode><cbc:TaxCurrencyCode>SAR</cbc:TaxCurrencyCode><cac:AdditionalDocumentReference><cbc:ID>ICV</cbc:ID><cbc:UUID>1</cbc:UUID></cac:AdditionalDocumentReference><cac:AdditionalDocumentReference><cbc:ID>PIH</cbc:ID><cac:Attachment><cbc:EmbeddedDocumentBinaryObject mimeCode=\"text/plain\">NWZlY2ViNjZmZmM4NmYzOGQ5NTI3ODZjNmQ2OTZjNzljMmRiYzIzOWRkNGU5MWI0NjcyOWQ3M2EyN2ZiNTdlOQ==</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference><cac:AdditionalDocumentReference><cbc:ID>QR</cbc:ID><cac:Attachment><cbc:EmbeddedDocumentBinaryObject mimeCode=\"text/plain\">ASTYtNix2YPYqSDYp9mE2YXYq9in2YQg2YTZhNiq2KzYp9ix2KkCDzM5OTk5OTk5OTkwMDAwMwMTMjAyNy0wMS0wOFQxOTo1NjozNAQGODA1LjAwBQYxMDUuMDAGLHBldUh3dFNTdU1FbWduZkU2cmtYa21IeFNMYkFPeHVBVTVTcFNHOU9qN0k9B2BNRVFDSUM5SytZNTEzMkZIdkFLTEtKK2dOZnRMYTZaNzFEaHU0dHl1R0dxc3Bsd05BaUJZY0FiSWdPVE5lNXI3dk0yN2ZMclZCRXNQRjdvUllQQUZSaFJZY1pzNGhBPT0IWDBWMBAGByqGSM49AgEGBSuBBAAKA0IABBDGxbUhZBmq+30twzQ+g+1GJ7/DmGL3db/mgTE8yJtjVL+zM39clYS5dIsXzIK9d71S0BZ1jJo0u5uk8CjHwFAJSDBGAiEA6KQR0v2Jxc/dNRFNn7CkWQxsa8So4IMESY+N2NjflOICIQD7B/3VBu6erPXky1AYmfZ8RvL1IXvj7HgQi+8KMUXuww==</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference><cac:Signature><cbc:ID>urn:oasis:names:specification:ubl:signature:Invoice</cbc:ID><cbc:SignatureMethod>urn:oasis:names:specification:ubl:dsig:enveloped:xades</cbc:SignatureMethod></cac:Signature><cac:AccountingSupplierParty><cac:Party><cac:PartyIdentification><cbc:ID schemeID=\"CRN\">1010528374</cbc:ID></cac:PartyIdentification><cac:PostalAddress><cbc:StreetName>طريق الملك عبد العزيز</cbc:StreetName><cbc:BuildingNumber>7421</cbc:BuildingNumber><cbc:CitySubdivisionName>الملز</cbc:CitySubdivisionName><cbc:CityName>الرياض</cbc:CityName><cbc:PostalZone>12641</cbc:PostalZone><cac:Country><cbc:IdentificationCode>SA</cbc:IdentificationCode></cac:Country></cac:PostalAddress><cac:PartyTaxScheme><cbc:CompanyID>399999999900003</cbc:CompanyID><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:PartyTaxScheme><cac:PartyLegalEntity><cbc:RegistrationName>شركة المثال للتجارة</cbc:RegistrationName></cac:PartyLegalEntity></cac:Party></cac:AccountingSupplierParty><cac:AccountingCustomerParty></cac:AccountingCustomerParty><cac:Delivery><cbc:ActualDeliveryDate>2027-01-08</cbc:ActualDeliveryDate></cac:Delivery><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount></cac:TaxTotal><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cac:TaxSubtotal><cbc:TaxableAmount currencyID=\"SAR\">700.00</cbc:TaxableAmount><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cac:TaxCategory><cbc:ID>S</cbc:ID><cbc:Percent>15.00</cbc:Percent><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:TaxCategory></cac:TaxSubtotal></cac:TaxTotal><cac:LegalMonetaryTotal><cbc:LineExtensionAmount currencyID=\"SAR\">700.00</cbc:LineExtensionAmount><cbc:TaxExclusiveAmount currencyID=\"SAR\">700.00</cbc:TaxExclusiveAmount><cbc:TaxInclusiveAmount currencyID=\"SAR\">805.00</cbc:TaxInclusiveAmount><cbc:PayableAmount currencyID=\"SAR\">805.00</cbc:PayableAmount></cac:LegalMonetaryTotal><cac:InvoiceLine><cbc:ID>1</cbc:ID><cbc:InvoicedQuantity unitCode=\"PCE\">2.00</cbc:InvoicedQuantity><cbc:LineExtensionAmount currencyID=\"SAR\">700.00</cbc:LineExtensionAmount><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cbc:RoundingAmount currencyID=\"SAR\">805.00</cbc:RoundingAmount></cac:TaxTotal><cac:Item><cbc:Name>Office chair</cbc:Name><cac:ClassifiedTaxCategory><cbc:ID>S</cbc:ID><cbc:Percent>15.00</cbc:Percent><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:ClassifiedTaxCategory></cac:Item><cac:Price><cbc:PriceAmount currencyID=\"SAR\">350.00</cbc:PriceAmount></cac:Price></cac:InvoiceLine></Invoice>"}' AS BLOB));
CREATE TABLE events (
    sequence INTEGER NOT NULL,
    type     TEXT NOT NULL,
    at       TEXT NOT NULL,
    detail   TEXT
);
INSERT INTO events VALUES (1, 'receipt_added', '2027-01-08T17:01:41.625406+00:00', NULL);
CREATE TABLE counts (
    till   TEXT NOT NULL,
    fiscal TEXT NOT NULL,
    upload TEXT NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (till, fiscal, upload)
) WITHOUT ROWID;
INSERT INTO counts VALUES ('till-1', 'queued', 'pending', 0);
INSERT INTO counts VALUES ('till-1', 'sealed', 'pending', 1);
CREATE TABLE shop (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    inn            TEXT,     -- Of the register that signed last.
    paused_through INTEGER,  -- Sales up to this sequence number do not reopen the shift.
    closing_totals BLOB      -- Read just before the last Z report, which resets the register's counters.
);
INSERT INTO shop VALUES (1, NULL, NULL, NULL);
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
CREATE TABLE boot (
    one            INTEGER PRIMARY KEY CHECK (one = 1),
    id             TEXT,
    boot_time      REAL,    -- On the clock that gave `sold_at` to the waiting sales after `after_sequence`.
    after_sequence INTEGER
);
INSERT INTO boot VALUES (1, '5583deed-4613-4fae-9d10-26796c36636a', 1799410802.7861271, 0);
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
INSERT INTO recovery VALUES (1, NULL, 0, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, 0);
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
