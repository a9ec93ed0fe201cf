"""One layer's experts, from and to checkpoints. `locate` and `producers` need no torch."""
