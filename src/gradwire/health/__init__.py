"""Live checks. They add no message: each rank's `vitals` ride on the roll call of every round.

`probe` measures this rank, and `judge` reads all ranks' vitals. So every rank finds the same.
In the same way, `timer` times some of this rank's steps, and `timesheet` joins all ranks' times
into a `breakdown`.
"""
