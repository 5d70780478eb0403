"""Templates for CPUs, where a workgroup is one thread that uses SIMD vectors."""
