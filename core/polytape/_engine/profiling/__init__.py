"""What a program launches, where that came from, and what it costs."""
