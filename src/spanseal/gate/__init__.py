"""The authority: it judges, signs and keeps state. It knows no context variable, span or framework."""
