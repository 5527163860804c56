"""Ties OpenTelemetry spans to evidence."""
