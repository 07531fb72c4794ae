"""Checks notes and prepayments against the stored invoices, and reports each invoice's balance."""
