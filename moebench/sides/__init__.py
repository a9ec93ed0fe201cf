"""Each side's code: git, checkouts and builds, and the proof of what a process loaded."""
