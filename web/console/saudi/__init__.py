"""The console pages that exist only for Saudi invoices: the PDF, spreadsheet upload and the VAT return."""
