"""The analyses, which read a jaxpr and report what it does. The passes that rewrite one are in `_passes`."""
