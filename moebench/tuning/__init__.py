"""`moebench tune`: searches tile sizes in ordinary workers, and writes the tables that backends read."""
