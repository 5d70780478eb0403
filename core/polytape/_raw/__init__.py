"""The layer beneath tensors: buffers, and kernels in a device's own language."""
