"""The multistage backend's kernel, in Gluon: `cp.async` into `mma.sync`, scheduled by hand."""
