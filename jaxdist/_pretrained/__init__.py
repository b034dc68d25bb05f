"""Weights in safetensors files, read a shard at a time and written back a tensor at a time."""
