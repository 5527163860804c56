"""Read-only web pages that verify the evidence on each view."""
