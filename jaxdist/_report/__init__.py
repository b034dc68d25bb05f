"""`trainer.report`: what a compiled step holds and sends."""
