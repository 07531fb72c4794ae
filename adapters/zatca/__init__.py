"""The ZATCA client, the invoice routes and unit onboarding."""
