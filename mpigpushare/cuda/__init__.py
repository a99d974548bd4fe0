"""The only floor that talks to the CUDA driver and compiler."""
