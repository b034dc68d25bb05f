"""Safe means, compressed means, and the handling of varying-axis types."""
