"""What the general reader cannot know: the habits of each tool, as tables of patterns.

A pattern must not depend on the values of digits, since one reading serves every line of a shape.
"""

import re
from typing import NamedTuple

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"


class Format(NamedTuple):
    """A tool whose log can be recognised."""

    name: str
    #: Matches the lines that carry its readings.
    signature: str
    #: Whether it averages the training loss over ranks, so that equal values prove nothing.
    averages: bool = False


#: The first that matches a line names it.
FORMATS = (
    Format("gradwire", r'^\{"version": \d+, "(?:kind|epoch)"', True),
    Format("sockeye", r"sockeye|\bE=\d+ B=\d+"),
    Format("gluon", r"\[Epoch \d+\]|Epoch \[\d+\] Batch|Epoch\[\d+\] Batch \[\d+\]/"),
    Format("mxnet", r"(?:Epoch|Iteration)\[\d+\] |Batch \[[\d-]+\]\s+Speed"),
    Format("dllogger", r"\bDLL \d", True),
    Format("keras", r"\d/\d+ (?:\[[=>.]|\xe2\x94|- \d+s\b)|\d+s - \w+: ", True),
    Format("lightning", r"v_num\b|^Epoch \d+: +\d+%", True),
    Format("fairseq", r"train_inner|\bnum_updates\b|_num_updates", True),
    Format("megatron", r"consumed samples|\blm[ _]loss", True),
    Format("torchtitan", r"\[titan\]|\b[tw]ps: .*\bmfu: ", True),
    Format("nanogpt", r"iter \d+: loss |step \d+: train loss |step:\d+/\d+ "),
    Format("mmengine", r"mmengine|(?:Epoch|Iter)\((?:train|val|test)\)|- mm[a-z]+ - ", True),
    Format("detectron2", r"\bd2\.\w|total_loss: .*\bmax_mem", True),
    Format("caffe", r"solver\.cpp|net output #|Iteration \d+(?: \(.{0,80}\))?, loss = "),
    Format("timm", r"Train: \d+ \[|Test(?: \(EMA\))?: \[ *\d+/\d+\] +Time:", True),
    Format("torchvision", r"\[ *\d+/\d+\]\s+eta: "),
    Format("pytorch_examples", r"Epoch: \[\d+\]\[|Train Epoch: |Test set: |\| ms/batch"),
    Format("huggingface", r"[\"'](?:learning_rate|eval_runtime|eval_loss)[\"']: ", True),
)
_SIGNATURES = [re.compile(format.signature) for format in FORMATS]


def format_of(line: str) -> str:
    """The tool that printed `line`, or nothing."""
    return next((f.name for f, s in zip(FORMATS, _SIGNATURES, strict=True) if s.search(line)), "")


def _compile(*patterns: str) -> list[re.Pattern[str]]:
    """`<name>` stands for a number that is the quantity of that name."""
    slot = re.compile(r"(?<!P)<([a-z_]+)>")
    return [re.compile(slot.sub(lambda m: f"(?P<{m[1]}>{NUMBER})", p)) for p in patterns]


_WORK = r"(?:batch|image|input|crop)[ _]size|resolution|seq(?:uence)?[ _]len\w*|data ?set|pipeline"
_CHANGE = r"chang|increas|switch|set to"
_CLOCK = r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?)(?:,\d+)?"
#: What launchers and loggers put in front. The general reader does not see what these match.
PREFIXES = _compile(
    r"\[(?:\d+,)?(?P<launcher_rank>\d+)\]<std(?:out|err)>:",
    r"\[(?:rank|default|trainer|GPU|gpu) ?(?P<launcher_rank>\d+)\]:?",
    r"^\W{0,3}(?:worker|node|host|algo|gpu)[-_]?(?P<launcher_rank>\d+)[\w.-]*\]?:\s",
    r"\(\w+ pid=(?P<launcher_rank>\d+)[^()]{0,40}\)",
    rf"(?:(?<![\d.])\d+[-/]\d+(?:[-/]\d+)?[ T_]|\b[IWEF]\d+ |^\W{{0,3}}){_CLOCK}"
    r"Z?(?: +\d+ (?=\S+\]))?",
    r"(?<![\d.:])\d+(?::\d+){1,2}(?![\d.])|(?<![\d.])\d+-\d+-\d+",
    r"(?<![\w.])[\w.]+\.(?:py|cpp|cc|h|cu|pt|pth|tar|ckpt|h5|params|jpg|png)\b(?::\d+)?",
    r"(?<![^\s\"'(=])(?:\w+:/|\.{1,2}|~)?/[\w.-]+/\S*",
    r"\b(?:INFO|DEBUG|WARNING)(?::[\w.]+:)?",
)
#: Numbers whose place, not a name, says what they are. The quantity may begin with a phase.
IDIOMS = _compile(
    # MXNet and Sockeye
    r"Iteration\[(?P<epoch>\d+)\]",
    r"Batch \[\d+-(?P<batch>\d+)\]",
    r"\bE=(?P<epoch>\d+) B=(?P<step>\d+)|\bs/sec=<samples_per_sec>",
    r"Time cost ?[=:] ?<epoch_time>|time cost: <epoch_time_>",
    # timm, the PyTorch examples and tutorials
    r"(?<=Train): (?P<epoch>\d+) (?=\[)",
    r"\[(?P<epoch>\d+), +(?P<batch>\d+)\](?= loss)",
    r"\[(?P<epoch>\d+)/\d+\](?= ?\[ *\d+/\d+\])",
    r"Accuracy of the \w+ on the \d+ (?:test|val\w*) images: <test_percent> ?%",
    # Keras
    r"(?<=[-\]\x81] )(?P<epoch_time>\d+)s(?= (?:- |\d+[mu]?s/))",
    r"belonging to (?P<classes>\d+) classes",
    # detectron2 and COCO's own summary
    r"copypaste: <val_map>(?:,[\w.]+){5}",
    r"\(AP\) @\[ IoU=[\d.]+:[\d.]+ *\| area= *all \| maxDets= *\d+ \] = <rounded_map>",
    # Caffe
    r"\(\* [\d.]+ = \S+ loss\)|(?<=output )#\d+|[\d.]+s/\d+ iters",
    # OpenNMT, DeepSpeed, and times in minutes and seconds
    r"\d+/<tokens_per_sec> tok/s",
    r"CurrSamplesPerSec=<samples_per_sec>",
    r"(?<![\w.])\d+m ?\d+s\b",
    # DeepSpeed and Apex name the old scale too
    r"(?i:loss scale)(?:: [\d.]+, reducing| to)(?: to)? <loss_scale>",
    # Horovod's examples, gradwire and others
    r"(?i:\b(?:with|on|using) (?P<workers>\d+) (?:workers?|ranks?|processes)\b)",
    r"Number of [GC]PUs: (?P<workers>\d+)|(?<![\w.])(?P<classes>\d+) classes\b",
)

#: Lines that mark a place in a run, by what they mean.
MARKS = {
    "skipped": re.compile(
        r"(?i)(?:overflow|\bnan\b|\binf\b|non-?finite|not finite|infinite).{0,80}\b(?:skip|ignor)"
        r"(?!\w* iterations:)|\bskip\w* .{0,60}(?:due to|because|since).{0,40}"
        r"(?:overflow|\bnan\b|\binf\b|finite)|grad(?:ient)? overflow"
    ),
    # After these, a step is a different amount of work.
    "new_workload": re.compile(
        rf"(?i)\b(?:{_WORK})s? (?:has |is |was )?(?:{_CHANGE})|unfreez"
        rf"|\b(?:{_CHANGE})\w* (?:\w+ )?(?:{_WORK})"
    ),
}
#: A line that has none of these holds nothing to read, which is quicker to see than to read it.
HINTS = (
    *("loss", "acc", "epoch", "step", "iter", "batch", "/s", "sec", "ppl", "perplex", "top", "err"),
    *("rank", "std", "class", "size", "worker", "gpu", "mem", "cost", "val", "train", "test", "ap"),
    *("lr", "time", "entropy", "nll", "mse", "prec@", "default", "chang", "switch", "increas"),
    *("nan", "label", "proc", "unfreez", "energy", "through", "norm", "rew", "return", "overflow"),
    *("skip", "scale", "stage", "phase", "fold", "warm", "major", "frequent"),
)
