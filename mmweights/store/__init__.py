"""Directories and bytes: mapped files, commit, retention and locks. No torch here."""
