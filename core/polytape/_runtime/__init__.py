"""Device memory and execution: the `DeviceContext` under each engine, and its runners."""
