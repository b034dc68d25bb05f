"""Fused attention, cross-entropy and mixture-of-experts dispatch, for any back end and under any plan."""
