"""Working state: one typed store for each kind, and all the SQL that the gate needs. None of it is evidence."""
