"""The Hopper kernel, in Gluon: one warp moves tiles with TMA while warp groups multiply them with `wgmma`."""
