"""The scenarios of local steps.

`speed` times the `contenders` on a slow link, and `quality` tunes them and trains them on the
`tasks`.
"""

#: The time to send a step's gradients, over the time to compute them; and the usual H.
WIRE_RATIO, STEPS = 30, 20
