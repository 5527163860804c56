"""Where evidence is kept: SQLite or PostgreSQL, the keys folder, and the one writer."""
