"""The bfloat16 dtype, in a module of its own because it needs the slow import of ml_dtypes."""

from polytape._base.dtypes import named

bfloat16 = named("bfloat16")
