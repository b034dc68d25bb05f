"""All that reads or rewrites a jaxpr."""
