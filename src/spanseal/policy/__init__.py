"""A policy file, compiled into rules that give each call its verdict."""
