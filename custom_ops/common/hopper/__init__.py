"""Parts of the warp-specialised kernels for Hopper, in Gluon. They are imported only if `GLUON` is on."""
