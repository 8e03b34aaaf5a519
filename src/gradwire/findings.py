"""What the doctor and the live checks find, and what to do about each kind of fault."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]

#: A run is input bound where loading takes this share of a step.
INPUT_SHARE = 0.4
#: Less than this a step is within the noise of a scheduler, whatever its share.
LEAST_SECONDS = 0.008


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    #: What was seen, with values and places.
    evidence: str
    #: The likely causes, most likely first, each with what to try.
    advice: str
    #: The curve that shows it, and the progress at which it does.
    series: str = ""
    x: float | None = None

    def __str__(self) -> str:
        return f"{self.severity} {self.code}: {self.evidence}\n{self.advice}"


def finding(
    code: str, severity: Severity, evidence: str, series: str = "", x: float | None = None
) -> Finding:
    """A finding with the usual advice for its code."""
    return Finding(code, severity, evidence, listed(*_CAUSES[code]), series, x)


def listed(*causes: str) -> str:
    if len(causes) == 1:
        return causes[0]
    return "\n".join(f"{number}. {cause}" for number, cause in enumerate(causes, start=1))


_CAUSES = {
    "stuck_at_chance": (
        "The learning rate is too high, and early steps killed the units or made all predictions "
        "equal. Divide it by 10, and warm up over 5 epochs if the batch is large.",
        "Labels do not match their inputs, or inputs are not scaled. Look at one batch, then try "
        "to fit that batch alone to a loss near 0.",
        "No update reaches the weights: a rate near 0, frozen or detached layers, a missing "
        "optimizer.step(), or a softmax before a loss that applies its own.",
    ),
    "flat_loss": (
        "The weights do not change. Check that the optimizer holds this model's parameters, that "
        "step() runs, and that gradients are not zero or None.",
        "The learning rate is far too low, or so high that the output saturated. Try 10 times "
        "more and 10 times less.",
        "The model predicts the mean or the commonest class. Try to fit one batch alone.",
    ),
    "late_start": (
        "The first learning rate was too high, and learning began only as it fell or by luck. "
        "Warm up over 5 epochs, or start 10 times lower.",
        "The initial weights or the inputs are badly scaled. Normalise the inputs, and check that "
        "the first loss is near the logarithm of the class count.",
    ),
    "diverged": (
        "The learning rate is too high for this batch size. Go back to a checkpoint from before "
        "the rise with a third of the rate, or a longer warm-up.",
        "Single batches give huge gradients. Clip their norm, at 1.0 for a start, and look at the "
        "data near that step.",
        "Precision or optimizer state: use bfloat16 in place of float16, or lower Adam's beta2.",
    ),
    "nan": (
        "The learning rate is too high, so values grew until they overflowed. Lower it, warm up, "
        "and clip the gradient norm.",
        "float16 overflowed. Use bfloat16, or torch.amp.GradScaler.",
        "A batch holds NaN, a label out of range or no target at all, or the loss takes log(0) or "
        "divides by 0. torch.autograd.set_detect_anomaly(True) names the operation.",
    ),
    "collapse": (
        "The learning rate is too high, or has risen too far. Go back to the best checkpoint with "
        "a lower rate, and clip the gradient norm.",
        "If only validation falls: BatchNorm's running statistics lag behind fast-moving weights "
        "or come from tiny batches. Lower the rate, or use larger batches on each worker.",
        "The data changes in mid-run: a sorted or unshuffled set, or a damaged shard.",
    ),
    "zero_validation": (
        "The metric is wrong, since even guessing scores above 0. Check that it is updated at "
        "all, and that predictions and labels have the same shape, type and numbering.",
        "Validation sees other classes than training, or runs a copy of the model that was never "
        "trained. Score a few training samples with the validation code.",
    ),
    "zero_loss": (
        "No target counts: every label is masked or cut off. Count the labels in a batch.",
        "The loss is NaN and the tool prints 0 for it. Use bfloat16 in place of float16.",
        "The answer leaks into the input. Check the masks and the shift of the targets.",
    ),
    "overfitting": (
        "The model has begun to memorise its training set. Keep the checkpoint of the best "
        "validation, and stop there.",
        "There is too little data for this model. Add data, augmentation, weight decay or "
        "dropout, or use a smaller or pretrained model.",
    ),
    "high_initial_loss": (
        "The first logits are too large. Normalise the inputs, and start the last layer small.",
        "The first steps blew up before this reading. Lower the learning rate, or warm up.",
        "The loss is summed over the batch or includes a penalty. Then this is harmless, but a "
        "sum also multiplies the learning rate.",
    ),
    "duplicate_data": (
        "The data is not divided, so more workers add nothing. Give each rank its part with "
        "gradwire.data.ShardSampler or DistributedSampler (MXNet: num_parts and part_index).",
        "Every rank seeds its generator of data alike. Add the rank to that seed.",
    ),
    "workers_disagree": (
        "Something changes the weights on some ranks only: a checkpoint loaded on one rank, a "
        "scheduler or an update that depends on the rank, or different learning rates.",
        "Gradients are not exchanged: backward always runs under no_sync, the model is used "
        "without its wrapper, or each process started a job of its own.",
    ),
    "straggler": (
        "Its data comes slower or its batches are larger. Compare loading times and batch sizes.",
        "Its machine is busy, hot or older. Look at top and nvidia-smi there, and swap two hosts "
        "to see whether the fault follows the machine.",
        "If it is simply slower, give it a smaller share of each batch: gradwire train --balance, "
        "or gradwire.GlobalLoader(balance=True).",
    ),
    "slowdown": (
        "Another job took the cores, the disk or the network, or a device is throttling. Look at "
        "every host: the slowest sets the pace.",
        "Something grows with each step, such as a list of losses that keeps their graphs. Watch "
        "memory, and store loss.item().",
        "The work itself grew, with longer sequences or larger images. Then this is expected.",
    ),
    "input_bound": (
        "Loading cannot keep up. Raise the DataLoader's num_workers, and set persistent_workers.",
        "The files are slow to reach or decode. Copy them to a local disk, packed and resized.",
        "The script does other work there, such as logging, metrics or an EMA. Do it less often.",
    ),
    "no_speedup": (
        "The network takes longer than the arithmetic. `gradwire predict` says whether it does, "
        "and what compression or a larger batch on each worker would gain.",
        "The batch was split, not grown, so each worker has too little to do in a step.",
        "The workers share one disk, or too few cores for their loaders and threads.",
    ),
    "out_of_memory": (
        "Halve the batch and accumulate gradients, or use gradwire.mirror. If the model itself is "
        'too large, share it among the ranks with shard="weights".',
        "Memory grows with each step, or validation runs without torch.no_grad().",
    ),
    "lost_worker": (
        "Another rank failed first. Look for the earliest error in the logs of all ranks.",
        "Ranks have different numbers of batches. Use gradwire.data.ShardSampler.",
    ),
    "crash": ("The numbers do not explain this. Read the lines before that one.",),
    "spike": ("Nothing, while it stays rare. Clipping the gradient norm limits such steps.",),
    "cannot_judge": (
        "Give more of the log, with the loss or the accuracy over many steps from the start. "
        "If classes are predicted, give their number with --classes.",
    ),
    "partly_read": ("Keep only the lines with readings, as with grep, and give those.",),
    "loss_scale_collapse": (
        "float16 overflows at any scale, as it does for many models that were pretrained in "
        "bfloat16. Use bfloat16, or keep the norms, the softmax and the loss in float32.",
        "The run is diverging, or NaN has reached the weights. Go back to a checkpoint from before "
        "the fall with a lower learning rate, and clip the gradient norm.",
    ),
    "zero_gradient": (
        "The loss does not depend on the weights: every label is masked, or the graph is cut by "
        "detach() or no_grad(). Print the loss's grad_fn and the count of labels.",
        "In GRPO and its kin, all answers to a prompt get the same reward or are masked as too "
        "long, so every advantage is 0. Look at one group's rewards and lengths.",
    ),
    "regressed": (
        "The learning rate is too high for a model that was already good, as in fine-tuning. "
        "Divide it by 10, or let it decay sooner, and keep the best checkpoint.",
        "Weight decay or augmentation is too strong for this data. Lower them.",
    ),
    "survived_error": ("Nothing, if the script handles it on purpose.",),
    "thinned": ("Nothing. For every reading of one part, give that part alone.",),
    "classes_inferred": ("If that is wrong, give the number with --classes.",),
}
