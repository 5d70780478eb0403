"""Data-parallel training over MPI. The public names are in `polytape_distributed.mpi`."""
