"""These modules are the gate. It judges what is on disk, and shares no code with the solvers."""
