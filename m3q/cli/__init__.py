"""Commands, progress and tables. No logic lives here."""
