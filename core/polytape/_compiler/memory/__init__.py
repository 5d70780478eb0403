"""Memory planning: decides which buffer holds each value, and where that buffer lies."""
