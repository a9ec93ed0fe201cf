"""`moebench ab auto`: chooses cases from the diff, and writes them as a scenario."""
