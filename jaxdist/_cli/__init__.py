"""The `jaxdist` command."""
