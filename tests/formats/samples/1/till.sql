PRAGMA user_version = 1;
CREATE TABLE installation (
    id      TEXT NOT NULL,
    sandbox INTEGER NOT NULL,
    owner   BLOB  -- Its tenant, environment and device. Set once, before the first upload.
);
INSERT INTO installation VALUES ('d637ae36-db5a-4c23-9cad-dae7f5e0fa83', 1, CAST('{"tenant":"sandbox-1","environment":"SANDBOX","device":"till-1"}' AS BLOB));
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
INSERT INTO receipts VALUES (1, '38d675ee-44a5-46ff-9b8c-bc0b26dde517', 'invoice 36083e25-eb6b-555f-91f5-d792ca73e423 1', X'', 'till-1', '2027-01-04T12:15:09.218172+00:00', '1799064909218-000000000', 'till', 'sealed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1799151006.0, 'pending', 0, 0.0, 0, 0, NULL, NULL, NULL, NULL);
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
INSERT INTO invoices VALUES ('36083e25-eb6b-555f-91f5-d792ca73e423', 1, CAST('[{"type":"workflow.request.discovered.v1","tenant":"sandbox-1","environment":"SANDBOX","kind":"invoice","route":"zatca.till","content":{"request":"","digest":"d0d47d74457b1419e349e05e2f4d243151b723ba04e3cd7f599ab2fedd701167","number":"SEALED","issued_at":"2027-01-04T15:10:06+03:00","facts":{"mode":"PHASE_2","invoice_type":"388","subtype":"simplified"}},"at":"2027-01-04T12:15:09.217037Z"},{"type":"workflow.submission.prepared.v1","payload":"","account":"58776d9db57ed730d0b4dadbd4778aa6","facts":{"uuid":"34330547-9f0e-4e6b-93ab-f6bf903c6afe","icv":1,"hash":"AaDYQheOcIULSJePlqgO7Q2DU6TOUdqdqQ3CBVvuNmo=","qr":"ASTYtNix2YPYqSDYp9mE2YXYq9in2YQg2YTZhNiq2KzYp9ix2KkCDzM5OTk5OTk5OTkwMDAwMwMTMjAyNy0wMS0wNFQxNToxMDowNgQGODA1LjAwBQYxMDUuMDAGLEFhRFlRaGVPY0lVTFNKZVBscWdPN1EyRFU2VE9VZHFkcVEzQ0JWdnVObW89B2BNRVVDSVFEa1pQMTlqOFR6QlBrS2Zlbk9HbVJWbytXV09TWFFReE9GOGFtVTZuNWptQUlnQW9ZUVFFUUIzOGZQUGJLNytYMmJBaWJyM3lhaFFvbW9uZWs4RUdsL0dVdz0IWDBWMBAGByqGSM49AgEGBSuBBAAKA0IABPZU+gzH8PwfpjeUO9yDqxZcIZojevH/ShdhnCeIvtPnk7pnKJAh7SddBbXjN2/kyMEIZ/PEEuuv9G0Ni5575ZAJRzBFAiEA2WusUlzMiMV0+6IPPtgg4Gk32Op4WWV222iMlCYSg1sCIGVcvyz8g2K5CXI/pbJt8uHC4kfc89VPYNMrCh4ixlnk","till":"till-1","unit":"till-1","total_tax_exclusive":"700.00","total_tax_amount":"105.00","total_amount":"805.00","payable_amount":"805.00","currency":"SAR","tax_breakdown":[{"rate":"15%","taxable":"700.00","tax":"105.00","prepaid_taxable":"0.00","prepaid_tax":"0.00"}]},"at":"2027-01-04T12:15:09.217037Z"}]' AS BLOB), 1, '58776d9db57ed730d0b4dadbd4778aa6', 1, 'AaDYQheOcIULSJePlqgO7Q2DU6TOUdqdqQ3CBVvuNmo=', NULL, 0);
INSERT INTO invoices VALUES ('c4fe2a7f-9b45-5b76-91c4-6143db0acc4f', 1, CAST('[{"type":"workflow.request.discovered.v1","tenant":"sandbox-1","environment":"SANDBOX","kind":"invoice","route":"zatca.till","content":{"request":"{\"invoice_number\": \"WRONG\", \"invoice_date\": \"2027-01-04T12:10:06+00:00\", \"line_items\": [{\"name\": \"Office chair\", \"quantity\": 2, \"unit_price\": \"350.00\", \"tax_rate\": 15}], \"total_amount\": \"1.00\"}","digest":"c839ffbd035f391ce3e5278228cf20d616f4e95889ff65cf77ff99852feb4a14","number":"WRONG","issued_at":"2027-01-04T15:10:06+03:00","facts":{"mode":"PHASE_2","invoice_type":"388","subtype":"simplified"}},"at":"2027-01-04T12:15:09.232362Z"},{"type":"workflow.job.terminal.v1","revision":1,"outcome":"rejected","errors":[{"code":"BR-CO-15","message":"The lines give 805.00, not 1. VAT is rounded once for each rate.","field":"total_amount"}],"at":"2027-01-04T12:15:09.232362Z"},{"type":"workflow.request.completed.v1","outcome":"rejected","at":"2027-01-04T12:15:09.232362Z"}]' AS BLOB), NULL, NULL, NULL, NULL, NULL, 0);
CREATE TABLE sales (
    sequence INTEGER PRIMARY KEY,
    sale     BLOB NOT NULL
);
INSERT INTO sales VALUES (1, CAST('{"unit":"58776d9db57ed730d0b4dadbd4778aa6","icv":1,"uuid":"34330547-9f0e-4e6b-93ab-f6bf903c6afe","hash":"AaDYQheOcIULSJePlqgO7Q2DU6TOUdqdqQ3CBVvuNmo=","first_hash":"AaDYQheOcIULSJePlqgO7Q2DU6TOUdqdqQ3CBVvuNmo=","issued_at":"2027-01-04T15:10:06+03:00","request":"{\"invoice_number\": \"SEALED\", \"invoice_date\": \"2027-01-04T12:10:06+00:00\", \"line_items\": [{\"name\": \"Office chair\", \"quantity\": 2, \"unit_price\": \"350.00\", \"tax_rate\": 15}]}","xml":"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Invoice xmlns=\"urn:oasis:names:specification:ubl:schema:xsd:Invoice-2\" xmlns:cac=\"urn:oasis:names:specification:ubl:schema:xsd:CommonAggregateComponents-2\" xmlns:cbc=\"urn:oasis:names:specification:ubl:schema:xsd:CommonBasicComponents-2\" xmlns:ext=\"urn:oasis:names:specification:ubl:schema:xsd:CommonExtensionComponents-2\"><ext:UBLExtensions><ext:UBLExtension><ext:ExtensionURI>urn:oasis:names:specification:ubl:dsig:enveloped:xades</ext:ExtensionURI><ext:ExtensionContent><sig:UBLDocumentSignatures xmlns:sig=\"urn:oasis:names:specification:ubl:schema:xsd:CommonSignatureComponents-2\" xmlns:sac=\"urn:oasis:names:specification:ubl:schema:xsd:SignatureAggregateComponents-2\" xmlns:sbc=\"urn:oasis:names:specification:ubl:schema:xsd:SignatureBasicComponents-2\"><sac:SignatureInformation><cbc:ID>urn:oasis:names:specification:ubl:signature:1</cbc:ID><sbc:ReferencedSignatureID>urn:oasis:names:specification:ubl:signature:Invoice</sbc:ReferencedSignatureID><ds:Signature xmlns:ds=\"http://www.w3.org/2000/09/xmldsig#\" Id=\"signature\"><ds:SignedInfo><ds:CanonicalizationMethod Algorithm=\"http://www.w3.org/2006/12/xml-c14n11\"/><ds:SignatureMethod Algorithm=\"http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha256\"/><ds:Reference Id=\"invoiceSignedData\" URI=\"\"><ds:Transforms><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::ext:UBLExtensions)</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::cac:Signature)</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/TR/1999/REC-xpath-19991116\"><ds:XPath>not(//ancestor-or-self::cac:AdditionalDocumentReference[cbc:ID=''QR''])</ds:XPath></ds:Transform><ds:Transform Algorithm=\"http://www.w3.org/2006/12/xml-c14n11\"/></ds:Transforms><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>AaDYQheOcIULSJePlqgO7Q2DU6TOUdqdqQ3CBVvuNmo=</ds:DigestValue></ds:Reference><ds:Reference Type=\"http://www.w3.org/2000/09/xmldsig#SignatureProperties\" URI=\"#xadesSignedProperties\"><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>MmI2ZmJkMzI2NDgxYWE1Njc5MWFkZWZjNmQzNWYyOTMwOWNhZDE5MDNjM2YzZTMyNGJkNTZmYzFjNWEzMzUwNw==</ds:DigestValue></ds:Reference></ds:SignedInfo><ds:SignatureValue>MEUCIQDkZP19j8TzBPkKfenOGmRVo+WWOSXQQxOF8amU6n5jmAIgAoYQQEQB38fPPbK7+X2bAibr3yahQomonek8EGl/GUw=</ds:SignatureValue><ds:KeyInfo><ds:X509Data><ds:X509Certificate>MIICqTCCAk+gAwIBAgITEVwNLQLo21TBVFzjakYozfuWVjAKBggqhkjOPQQDAjBUMRcwFQYKCZImiZPyLGQBGRYHaW52YWxpZDEZMBcGCgmSJomT8ixkARkWCXNpbXVsYXRvcjEeMBwGA1UEAwwVU0lNVUxBVEVELUVJTlZPSUNFLUNBMB4XDTI3MDEwNDEyMDUwOFoXDTMyMDEwNDEyMTUwOFowbjELMAkGA1UEBhMCU0ExDzANBgNVBAsMBnRpbGwtMTEtMCsGA1UECgwk2LTYsdmD2Kkg2KfZhNmF2KvYp9mEINmE2YTYqtis2KfYsdipMR8wHQYDVQQDDBZ0aWxsLTEtMzk5OTk5OTk5OTAwMDAzMFYwEAYHKoZIzj0CAQYFK4EEAAoDQgAE9lT6DMfw/B+mN5Q73IOrFlwhmiN68f9KF2GcJ4i+0+eTumcokCHtJ10FteM3b+TIwQhn88QS66/0bQ2LnnvlkKOB6DCB5TCB4gYDVR0RBIHaMIHXpIHUMIHRMT4wPAYDVQQEDDUxLWZpc2NhbGZsb3d8Mi1FR1N8My00OWQwNzRkOGNlY2U0NjE0YWRhMjhkOGFjYjk5ZTIxNDEfMB0GCgmSJomT8ixkAQEMDzM5OTk5OTk5OTkwMDAwMzENMAsGA1UEDAwEMDEwMDFDMEEGA1UEGgw6NzQyMSDYt9ix2YrZgiDYp9mE2YXZhNmDINi52KjYryDYp9mE2LnYstmK2LIsINin2YTYsdmK2KfYtjEaMBgGA1UEDwwRU3VwcGx5IGFjdGl2aXRpZXMwCgYIKoZIzj0EAwIDSAAwRQIhANlrrFJczIjFdPuiDz7YIOBpN9jqeFlldttojJQmEoNbAiBlXL8s/INiuQlyP6WybfLhwuJH3PPVT2DTKwoeIsZZ5A==</ds:X509Certificate></ds:X509Data></ds:KeyInfo><ds:Object><xades:QualifyingProperties xmlns:xades=\"http://uri.etsi.org/01903/v1.3.2#\" Target=\"signature\"><xades:SignedProperties Id=\"xadesSignedProperties\"><xades:SignedSignatureProperties><xades:SigningTime>2027-01-04T15:15:09</xades:SigningTime><xades:SigningCertificate><xades:Cert><xades:CertDigest><ds:DigestMethod Algorithm=\"http://www.w3.org/2001/04/xmlenc#sha256\"/><ds:DigestValue>OGJmYTY3MjQ2ZWFiMjMzZWJhOWRlNGM1NmMyZmUxMTNiOWQ3MDAxZWViMjNkOTFhNzE1MTJhM2MxNWNlNWU2OQ==</ds:DigestValue></xades:CertDigest><xades:IssuerSerial><ds:X509IssuerName>CN=SIMULATED-EINVOICE-CA, DC=simulator, DC=invalid</ds:X509IssuerName><ds:X509SerialNumber>387131482181879808562005281066431587488077398</ds:X509SerialNumber></xades:IssuerSerial></xades:Cert></xades:SigningCertificate></xades:SignedSignatureProperties></xades:SignedProperties></xades:QualifyingProperties></ds:Object></ds:Signature></sac:SignatureInformation></sig:UBLDocumentSignatures></ext:ExtensionContent></ext:UBLExtension></ext:UBLExtensions><cbc:ProfileID>reporting:1.0</cbc:ProfileID><cbc:ID>SEALED</cbc:ID><cbc:UUID>34330547-9f0e-4e6b-93ab-f6bf903c6afe</cbc:UUID><cbc:IssueDate>2027-01-04</cbc:IssueDate><cbc:IssueTime>15:10:06</cbc:IssueTime><cbc:InvoiceTypeCode name=\"0200000\">388</cbc:InvoiceTypeCode><cbc:DocumentCurrencyCode>SAR</cbc:DocumentCurrencyCode><cbc:TaxCurrencyCode>SAR</cbc:TaxCurrencyCode><cac:AdditionalDocumentReference><cbc:ID>ICV</cbc:ID><cbc:UUID>1</cbc:UUID></cac:AdditionalDocumentReference><cac:AdditionalDocumentReference><cbc:ID>PIH</cbc:ID><cac:Attachment><cbc:EmbeddedDocumentBinaryObject mimeCode=\"text/plain\">NWZlY2ViNjZmZmM4NmYzOGQ5NTI3ODZjNmQ2OTZjNzljMmRiYzIzOWRkNGU5MWI0NjcyOWQ3M2EyN2ZiNTdlOQ==</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference><cac:AdditionalDocumentReference><cbc:ID>QR</cbc:ID><cac:Attachment><cbc:EmbeddedDocumentBinaryObject mimeCode=\"text/plain\">ASTYtNix2YPYqSDYp9mE2YXYq9in2YQg2YTZhNiq2KzYp9ix2KkCDzM5OTk5OTk5OTkwMDAwMwMTMjAyNy0wMS0wNFQxNToxMDowNgQGODA1LjAwBQYxMDUuMDAGLEFhRFlRaGVPY0lVTFNKZVBscWdPN1EyRFU2VE9VZHFkcVEzQ0JWdnVObW89B2BNRVVDSVFEa1pQMTlqOFR6QlBrS2Zlbk9HbVJWbytXV09TWFFReE9GOGFtVTZuNWptQUlnQW9ZUVFFUUIzOGZQUGJLNytYMmJBaWJyM3lhaFFvbW9uZWs4RUdsL0dVdz0IWDBWMBAGByqGSM49AgEGBSuBBAAKA0IABPZU+gzH8PwfpjeUO9yDqxZcIZojevH/ShdhnCeIvtPnk7pnKJAh7SddBbXjN2/kyMEIZ/PEEuuv9G0Ni5575ZAJRzBFAiEA2WusUlzMiMV0+6IPPtgg4Gk32Op4WWV222iMlCYSg1sCIGVcvyz8g2K5CXI/pbJt8uHC4kfc89VPYNMrCh4ixlnk</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference><cac:Signature><cbc:ID>urn:oasis:names:specification:ubl:signature:Invoice</cbc:ID><cbc:SignatureMethod>urn:oasis:names:specification:ubl:dsig:enveloped:xades</cbc:SignatureMethod></cac:Signature><cac:AccountingSupplierParty><cac:Party><cac:PartyIdentification><cbc:ID schemeID=\"CRN\">1010528374</cbc:ID></cac:PartyIdentification><cac:PostalAddress><cbc:StreetName>طريق الملك عبد العزيز</cbc:StreetName><cbc:BuildingNumber>7421</cbc:BuildingNumber><cbc:CitySubdivisionName>الملز</cbc:CitySubdivisionName><cbc:CityName>الرياض</cbc:CityName><cbc:PostalZone>12641</cbc:PostalZone><cac:Country><cbc:IdentificationCode>SA</cbc:IdentificationCode></cac:Country></cac:PostalAddress><cac:PartyTaxScheme><cbc:CompanyID>399999999900003</cbc:CompanyID><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:PartyTaxScheme><cac:PartyLegalEntity><cbc:RegistrationName>شركة المثال للتجارة</cbc:RegistrationName></cac:PartyLegalEntity></cac:Party></cac:AccountingSupplierParty><cac:AccountingCustomerParty></cac:AccountingCustomerParty><cac:Delivery><cbc:ActualDeliveryDate>2027-01-04</cbc:ActualDeliveryDate></cac:Delivery><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount></cac:TaxTotal><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cac:TaxSubtotal><cbc:TaxableAmount currencyID=\"SAR\">700.00</cbc:TaxableAmount><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cac:TaxCategory><cbc:ID>S</cbc:ID><cbc:Percent>15.00</cbc:Percent><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:TaxCategory></cac:TaxSubtotal></cac:TaxTotal><cac:LegalMonetaryTotal><cbc:LineExtensionAmount currencyID=\"SAR\">700.00</cbc:LineExtensionAmount><cbc:TaxExclusiveAmount currencyID=\"SAR\">700.00</cbc:TaxExclusiveAmount><cbc:TaxInclusiveAmount currencyID=\"SAR\">805.00</cbc:TaxInclusiveAmount><cbc:PayableAmount currencyID=\"SAR\">805.00</cbc:PayableAmount></cac:LegalMonetaryTotal><cac:InvoiceLine><cbc:ID>1</cbc:ID><cbc:InvoicedQuantity unitCode=\"PCE\">2.00</cbc:InvoicedQuantity><cbc:LineExtensionAmount currencyID=\"SAR\">700.00</cbc:LineExtensionAmount><cac:TaxTotal><cbc:TaxAmount currencyID=\"SAR\">105.00</cbc:TaxAmount><cbc:RoundingAmount currencyID=\"SAR\">805.00</cbc:RoundingAmount></cac:TaxTotal><cac:Item><cbc:Name>Office chair</cbc:Name><cac:ClassifiedTaxCategory><cbc:ID>S</cbc:ID><cbc:Percent>15.00</cbc:Percent><cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme></cac:ClassifiedTaxCategory></cac:Item><cac:Price><cbc:PriceAmount currencyID=\"SAR\">350.00</cbc:PriceAmount></cac:Price></cac:InvoiceLine></Invoice>"}' AS BLOB));
CREATE TABLE events (
    sequence INTEGER NOT NULL,
    type     TEXT NOT NULL,
    at       TEXT NOT NULL,
    detail   TEXT
);
INSERT INTO events VALUES (1, 'receipt_added', '2027-01-04T12:15:09.218172+00:00', NULL);
CREATE TABLE counts (
    till   TEXT NOT NULL,
    fiscal TEXT NOT NULL,
    upload TEXT NOT NULL,
    count  INTEGER NOT NULL,
    PRIMARY KEY (till, fiscal, upload)
) WITHOUT ROWID;
INSERT INTO counts VALUES ('till-1', 'queued', 'pending', 0);
INSERT INTO counts VALUES ('till-1', 'sealed', 'pending', 1);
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
