"""Runs a function that was written for one device on all the devices of a plan."""
