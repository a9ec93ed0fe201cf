"""Kernel cases as sessions of the loop. A session is a worker process."""
