"""The rows of `gradwire bench` for local steps. It does not import torch.

`ways` has the contenders, and `lessons` what they learn. `speed` times them on a slow link, and
`quality` tunes and trains them.
"""

#: The time to send a step's gradients, over the time to compute them; and the usual H.
WIRE_RATIO, STEPS = 30, 20
ROWS = {
    "local-steps": "a paced step and its bytes, where sending takes 30 times as long as computing",
    "local-steps-text": "the loss of local steps and of tuned baselines, on a language model",
    "local-steps-images": "the same for LeNet on Fashion-MNIST",
}
