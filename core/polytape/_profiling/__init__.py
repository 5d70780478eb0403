"""Describes and times the launches of a program, and compares them with the roofline."""
