"""What the words before a number, and the unit after it, say that the number is."""

import re
from functools import lru_cache
from typing import NamedTuple

#: Quantities that say how well the model does. `merit` is any other measure that should rise, and
#: `score` is a bare `train=` or `val=`.
QUALITY = frozenset(
    {"loss", "perplexity", "accuracy", "error", "top5", "map", "merit", "score", "reward"}
)
#: Quantities that a run is given, as against those that it measures.
SETTINGS = frozenset(
    {"classes", "workers", "batch_size", "warmup_steps", "warmup_epochs", "majority_share"}
)
RATES = ("samples_per_sec", "tokens_per_sec", "steps_per_sec")
COUNTERS = ("step", "batch", "epoch")
# A word that names a number, a number with its unit, or else a word.
_WORD = re.compile(
    r"""[a-z][\w/@-]*["']?[ :=\[]+[-+.]?\d|\d[\d.,]* ?[a-z]+(?:/[a-z]+)?|([a-z]{3,}\d{0,2})"""
)
_NOT_A_SUBJECT = re.compile(
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)"
    r"|info|debug|warning|root|main|eta|nan|inf|none|null|true|false|warm|warmup|the|and|for|after"
)
#: The subject of records whose line breaks were lost.
UNKNOWN_SUBJECT = "?"


class Name(NamedTuple):
    """The meaning of a number: its quantity, and its `label` as the log spells it."""

    quantity: str
    label: str = ""
    #: "train", "val" or "test", if the name itself says so.
    phase: str = ""
    #: 0 for the quantity itself, and more for a part or a variant, as in `loss_bbox`.
    minor: int = 0
    #: To seconds, bytes or joules.
    scale: float = 1.0
    #: The word in front, which tells `foo loss` from `bar loss` on one line.
    qualifier: str = ""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PHASES = {
    **dict.fromkeys(_set("train training trn tr"), "train"),
    **dict.fromkeys(_set("val valid validation validate validating vld dev"), "val"),
    **dict.fromkeys(_set("eval evaluation evaluate evaluating"), "val"),
    **dict.fromkeys(_set("test testing tst inference"), "test"),
}
_HEADS = {
    **dict.fromkeys(_set("loss losses cost nll xent crossentropy ce nllloss celoss"), "loss"),
    **dict.fromkeys(_set("ppl perplexity"), "perplexity"),
    **dict.fromkeys(_set("acc accuracy accu accs top1 acc1 prec1"), "accuracy"),
    **dict.fromkeys(_set("top5 acc5 prec5 topk"), "top5"),
    **dict.fromkeys(_set("err err1 error1"), "error"),
    "map": "map",
    **dict.fromkeys(_set("f1 auc auroc miou iou dice bleu"), "merit"),
    **dict.fromkeys(_set("reward rewards rew"), "reward"),
}
# Stand-ins that count as a loss only where a log has no other.
_WEAK_LOSSES = _set("mse mae rmse l bpc bpb")
_FILLERS = _set(
    "avg ave average averaged mean total tot overall batch minibatch mini running current cur lm "
    "epoch step iter value is was of set data categorical sparse binary metrics metric main "
    "global smoothed final reduced coco bbox box the rate percent b"
)
_PARTS = _set(
    "kl kld aux auxiliary cls class reg regularization recon reconstruction mask obj dfl sop nsp "
    "d g disc discriminator gen generator adv adversarial policy critic actor ema balancing z"
)
# These make a number a setting, a record or a statistic, and not the reading of this step.
_NOT_A_READING = _set(
    "best max min lowest highest prev previous last old target initial baseline std var delta diff "
    "scale scaler scaling weight weights coef coeff factor lambda alpha beta gamma type fn func "
    "every freq interval threshold tol patience smoothing time times steps grad gradient num "
    "count size window from to by expected chosen rejected margins accuracies"
)
_ITEMS = r"samples?|images?|imgs?|im|examples?|ex|frames|sequences|seqs?|sent(?:ence)?s|clips"
_TOKENS = r"tokens?|toks?|words?"
_STEPS = r"it|iters?|iterations?|steps?|updates?|batch(?:es)?|i"
_SECOND = r"s(?:ec(?:ond)?s?)?"
_PER_SECOND = rf"(?:_per_{_SECOND}|_sec)(?:_per)?(?:_gpu|_device)?"
_ANY = r"(?:\w+_)?"
# In these patterns `_` also matches a space. Each must match whole words at the name's end.
_OTHERS = {
    "warmup_steps": r"(?:lr_|num_)?warm_?up_(?:steps|iters|iterations|updates)",
    "warmup_epochs": r"(?:lr_)?warm_?up_epochs?",
    "stage": r"stage|phase|fold",
    "epoch": r"(?:current_)?epoch|ep|epoch_(?:num|no|id|idx)",
    "step": r"(?:trainer_)?(?:global_)?steps?|iter(?:ation|s)?|itr?|num_updates|updates?",
    "batch": r"(?:mini_?)?batch(?:_idx|_id|_num)?",
    "worker": r"(?:global_|local_)?rank|worker(?:_id)?|node|replica|proc(?:ess)?",
    "lr": r"lr(?:_0|_pg0|_adamw?|_sgd)?|learning_?rate",
    "grad_norm": r"g(?:rad(?:ient)?)?_?norm|norm",
    "nan_steps": r"number_of_nan_iterations",
    "skipped_steps": r"number_of_skipped_iterations",
    "loss_scale": r"(?:loss|grad|amp)_scaler?",
    "majority_share": r"(?:majority|most_frequent)(?:_class)?(?:_baseline|_share)?(?:_acc\w*)?",
    "samples_per_sec": rf"{_ANY}(?:{_ITEMS}){_PER_SECOND}|ips|throughput",
    "tokens_per_sec": rf"{_ANY}(?:{_TOKENS}){_PER_SECOND}|tps|wps",
    "steps_per_sec": rf"{_ANY}(?:{_STEPS}){_PER_SECOND}|ups",
    "data_time": (
        r"(?:avg_)?data(?:_?time|_?(?:load(?:ing|er)?|wait|fetch)(?:_time)?|_t)?|load(?:ing)?_time"
        r"|(?:avg_)?reader_cost|time_data|wait(?:ing)?_for_data"
    ),
    "step_time": (
        rf"(?:{_STEPS})_(?:time|avg)|time_per_(?:{_STEPS})|(?:{_SECOND}|ms)_(?:per_)?(?:{_STEPS})|dt"
        r"|(?:avg_)?batch_(?:cost|t)"
    ),
    "time": r"(?:epoch_|elapsed_)?time(?:_cost|_taken|_elapsed)?|elapsed|took|duration",
    "memory": r"(?:peak_|max_)?(?:gpu_|cuda_)?(?:mem|memory|vram)(?:_usage|_used|_allocated)?"
    r"|max_allocated|peak_gpu",
    "energy": r"energy(?:_used|_consumed)?",
    "classes": r"(?:num|n|nb|number_of)_?(?:class(?:es)?|labels)|classes|(?:padded_)?vocab_size",
    "workers": r"world_?size|(?:num|n)_?gpus|nproc_per_node|num_processes",
    "batch_size": r"(?:global_|total_)?batch_?size",
}
_OTHER = re.compile(
    "(?:^| )(?:" + "|".join(f"(?P<{q}>{p.replace('_', '[ _]')})" for q, p in _OTHERS.items()) + ")$"
)
_SCALES = {
    "ms": 1e-3,
    "us": 1e-6,
    "min": 60.0,
    "mins": 60.0,
    "minutes": 60.0,
    **dict.fromkeys(_set("s sec secs second seconds bytes j joules"), 1.0),
    "mb": 2.0**20,
    "mib": 2.0**20,
    "m": 2.0**20,
    "gb": 2.0**30,
    "gib": 2.0**30,
    "g": 2.0**30,
    "kj": 1e3,
    "wh": 3.6e3,
    "kwh": 3.6e6,
}
_UNIT = re.compile(
    rf"\s?(?:(?P<kilo>k ?)?(?:(?P<samples_per_sec>{_ITEMS}|)|(?P<tokens_per_sec>{_TOKENS})"
    rf"|(?P<steps_per_sec>{_STEPS}))(?: ?/ ?| per ){_SECOND}"
    rf"|(?P<each>{_SECOND}|ms|us)(?: ?/ ?| per )(?P<step_time>{_STEPS})"
    rf"|(?P<plain>{'|'.join(sorted(_SCALES, key=len, reverse=True))}))(?![a-z_/-]| ?[:=])",
    re.I,
)
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"(?:episod(?:e|ic)|ep|mean|avg|average)[-_ ]?ret(?:urns?)?\b", "reward"),
        (r"\bmap@?(?=50)", "map_"),
        (r"top[-_ ]?k[-_ ]\w+", "topk"),
        (r"(top|acc|prec|err|error)(?:uracy|ision)?[-_ @]?([15])(?!\d)", r"\1\2"),
        (r"(?:top|acc|prec)[-_@]?(?:[2-46-9]|\d\d)", "topk"),
        (rf"/ ?({_SECOND})\b", r"_per_\1"),
        (r"cross[-_ ]?entropy(?:loss)?", "crossentropy"),
        (r"(top1|classification)[-_ ]error", "err"),
        (r"\b(train|val|valid|test|eval|avg|total)(loss|acc)", r"\1_\2"),
        (r"[()\[\]#*\"'%]", " "),
        (r"[^a-z0-9 ]+", "_"),
        (r"[ _]* [ _]*", " "),
    )
]
# The overlaps at which a detector is scored, as in mAP@.5:.95, are part of the name.
_OVERLAPS = re.compile(r"(?<=AP)(?:[@_]\[?\d?\.\d+(:\d?\.\d+)?\]?|\d\d(-\d\d))", re.I)
_CLAUSE_END = re.compile(r"[,;|\t:={}<>\x80-\xff]|\s-+\s|\s\s(?=\w)|\]\s*(?=\w)|\.\s")
_LINK = " \t\v:=\"'[(#~>"


def phase_of(text: str) -> str:
    """The last phase that `text` names in a word of its own, so that it heads what follows."""
    # The PyTorch ImageNet example and TensorFlow's Estimator do not name their validation.
    if re.search(r"(?:^|\s)\* +(?:Acc|Prec)@1|Saving dict for", text):
        return "val"
    words = re.findall(r"[a-z][\w/-]*", text.lower())
    return next((_PHASES[word] for word in reversed(words) if word in _PHASES), "")


def _is_vocabulary(word: str) -> bool:
    """Whether `word` is one that names of quantities are made of."""
    return word in _PHASES or word in _HEADS or word in _FILLERS or bool(_OTHER.fullmatch(word))


def plain_overlaps(text: str) -> str:
    """`text`, as long as it is, with no numbers left in the names of mAP."""
    return _OVERLAPS.sub(
        lambda found: ("50_95" if found[1] or found[2] else "50").ljust(len(found[0]), "_"), text
    )


@lru_cache(maxsize=4096)
def name_of(before: str) -> Name | None:
    """The meaning of the name that `before` ends in."""
    before = re.sub(r"(?:tensor|np\.float\d+|array)\(\[?$|\.{3,}", "", before[-120:])
    before = plain_overlaps(before)
    clause = _CLAUSE_END.split(before.rstrip(_LINK).removesuffix(" -"))[-1].lower()
    for pattern, spelling in _SPELLINGS:
        clause = pattern.sub(spelling, clause)
    tokens = clause.strip(" _").split()[-6:]
    if not tokens:
        return None
    if not (name := _other(tokens) or _quality(tokens)) and tokens[-1] in _PHASES:
        return Name("score", tokens[-1], _PHASES[tokens[-1]], 3)
    return name


def unit_at(line: str, position: int) -> tuple[str, float, int]:
    """The quantity that a unit at `position` implies, if any; its scale; and where it ends."""
    if not (unit := _UNIT.match(line, position)):
        return "", 0.0, position
    if unit["plain"]:
        return "", _SCALES[unit["plain"].lower()], unit.end()
    if unit["step_time"]:
        return "step_time", _SCALES[unit["each"].lower()], unit.end()
    quantity = next(rate for rate in RATES if unit[rate] is not None)
    return quantity, 1e3 if unit["kilo"] else 1.0, unit.end()


def measured_in(unit: str, before: str) -> Name | None:
    """Energy or memory, where a unit follows the words `before` it and precedes the number."""
    unit = unit.strip().lower()
    if unit in ("j", "kj", "wh", "kwh"):
        return Name("energy", "energy", scale=_SCALES[unit])
    if unit in ("mb", "mib", "gb", "gib") and re.search(
        r"(?i)mem(?:ory)?(?:[ _]us\w+)? ?$", before
    ):
        return Name("memory", "memory", scale=_SCALES[unit])
    return None


def _other(tokens: list[str]) -> Name | None:
    phase = next((_PHASES[w] for w in tokens[-1].split("_") if w in _PHASES), "")
    kept = ("_".join(w for w in token.split("_") if w not in _PHASES) for token in tokens)
    text, scale = " ".join(filter(None, kept)), 0.0
    match = _OTHER.search(text)
    if not match and (unit := re.search(r"[ _](\w+?)$", text.replace("_", " "))):
        scale = _SCALES.get(unit[1], 0.0)
        match = _OTHER.search(text[: unit.start()]) if scale else None
    if not match or not (quantity := match.lastgroup):
        return None
    words, label = set(re.split("[ _]", text)), match[quantity]
    if quantity in COUNTERS and (words & _HEADS.keys()) and "_" in tokens[-1]:
        return None
    if quantity in ("time", "data_time") and words & _set("total eta remaining wall start end"):
        return None
    if quantity in (*COUNTERS, "worker") and words & _set("best per lora max start every last"):
        return None
    if quantity == "loss_scale" and words & _set("min minimum initial init max"):
        return None
    if quantity == "step_time" and label.startswith("ms"):
        scale = 1e-3
    if quantity == "memory" and not scale:
        scale = _SCALES["mb"]
    return Name(quantity, f"{phase} {label}".strip(), phase, 0, scale or 1.0)


def _quality(tokens: list[str]) -> Name | None:
    words = [(word, place) for place, token in enumerate(tokens) for word in token.split("_")]
    heads = [i for i, (word, _) in enumerate(words) if word in _HEADS]
    weak = [i for i, (word, _) in enumerate(words) if word in _WEAK_LOSSES]
    if not (heads or weak):
        return None
    home = words[(heads or weak)[-1]][1]
    known = _FILLERS | _PHASES.keys() | _HEADS.keys() | _PARTS | _NOT_A_READING - {"to", "from"}
    if any(word not in known for word, place in words if place > home):
        return None
    first = home
    while first and set(tokens[first - 1].split("_")) <= known:
        first -= 1
    used = [word for word, place in words if place >= first]
    if _NOT_A_READING.intersection(used) or (not heads and used[-1] == "l" and len(used) > 2):
        return None
    kinds = [_HEADS[word] for word in used if word in _HEADS] or ["loss"]
    quantity = next((kind for kind in ("top5", "error", "perplexity") if kind in kinds), kinds[-1])
    if quantity == "top5" and "error" in kinds:
        return None
    plain = _FILLERS | _PHASES.keys() | _HEADS.keys() | ({"50", "95"} if "95" in used else set())
    if quantity == "loss":
        plain -= {"bbox", "box"}
    minor = 3 if not heads else 2 if set(used) - plain else int(used[-1] in ("nll", "ce"))
    phase = next((_PHASES[w] for w in reversed(used) if w in _PHASES), "")
    qualifier = tokens[first - 1] if first else ""
    return Name(quantity, " ".join(tokens[first:]), phase, minor, 1.0, qualifier)


def subject_of(start: str) -> str:
    """A line's other words before its first reading, such as the name of a benchmark or a stage.

    They tell apart readings that have one name but are about different things.
    """
    words = filter(None, _WORD.findall(start[-200:].lower()))
    return " ".join(w for w in words if not _is_vocabulary(w) and not _NOT_A_SUBJECT.fullmatch(w))
