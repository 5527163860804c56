"""Web pages that verify the evidence on each view, and the inbox."""
