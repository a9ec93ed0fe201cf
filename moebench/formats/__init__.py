"""Quantization formats. `facts` needs no torch, so the controlling process may import it."""
