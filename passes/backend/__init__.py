"""What a target is, and what its kernels are written with."""
