"""Who moves which bytes, and by which kernel. Pure functions: no driver and no MPI."""
