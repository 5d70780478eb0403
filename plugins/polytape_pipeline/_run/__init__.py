"""What carries a frame through the stages."""
