"""Kernel selection and autotuning: picks one of the candidates that the templates offer."""
