"""The manifest: its records, values, limits and checks. No torch here."""
