"""The runtime that moves frames through a pipeline's stages."""
