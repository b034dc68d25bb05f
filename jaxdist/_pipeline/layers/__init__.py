"""Partitions the trace of an ordinary loss into a first part, one layer, and a last part.

`flatten` writes the trace out as one list of equations, `weights` proposes which weights make up each layer,
`alignment` matches the layers' equations, `block` rolls them into one, and `partition` adds what comes before and
after. `block` also says why the result cannot be wrong.
"""
