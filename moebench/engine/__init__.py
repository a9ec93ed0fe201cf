"""The embedded model server: a small decoder whose MoE layers call any backend. `architecture` needs no torch."""
