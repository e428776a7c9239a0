"""The warp-specialised scaled GEMM, in Gluon. It is imported only if `GLUON` is on."""
