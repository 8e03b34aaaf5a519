"""Local steps: hosts train apart, and average their changes every H steps. This is DiLoCo.

The weights are cut into `fragments`, which take turns. A fragment's change leaves at one step, and
the average is applied a fixed number of steps later. So it travels while training goes on, and no
result depends on timing. `rounds` counts the steps and keeps that schedule.
"""
