"""The MCP gateway. `stdio` or `http` takes a client's messages, `relay` passes them on, and `calls` gates the tools."""
