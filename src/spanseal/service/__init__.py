"""The gate over HTTP, for clients that hold nothing but a credential."""
