"""The compiler, which turns a graph into kernels that a device can replay.

`planner` makes a plan from a graph and a `DeviceSpec` without a driver, `loader` has a driver
compile that plan, and `driver` joins the two with autotuning and the plan cache.
"""
