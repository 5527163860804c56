"""Lists and reports of calls, for people and for spreadsheets."""
