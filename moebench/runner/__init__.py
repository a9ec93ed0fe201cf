"""Sides, worker processes and the order in which they run. It holds no statistics and never imports torch."""
