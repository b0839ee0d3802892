"""What every layer shares: checks, meshes, the format, the rules and the kernels' contract."""
