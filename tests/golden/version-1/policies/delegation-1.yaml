hosted_tools: deny    # the default is record
