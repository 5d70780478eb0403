"""Fast Fourier transforms along an axis."""
