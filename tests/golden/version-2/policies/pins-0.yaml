pins: mcp    # off (the default), mcp, or all to include local tools
