"""What a run stores, and the store itself."""
