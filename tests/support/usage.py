"""Token counts for a scripted reply."""

from agent_framework import Content


def usage(tokens_in, tokens_out=0):
    return Content.from_usage({"input_token_count": tokens_in, "output_token_count": tokens_out})
