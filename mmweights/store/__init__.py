"""One run on disk: its files, commit, retention and locks. No torch here."""
