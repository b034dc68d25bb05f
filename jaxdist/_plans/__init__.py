"""Where arrays live: a mesh and partition specs."""
