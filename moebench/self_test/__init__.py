"""`moebench doctor --self-test`: an `ab` of a kernel whose results are known, and checks that they came out so."""
