"""Saudi e-invoices: the request model, validation, UBL rendering, signing and verification."""
