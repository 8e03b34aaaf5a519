"""The messages with which training jobs fail, each with its causes and cures."""

import re
from dataclasses import dataclass
from typing import Literal

#: What a message says about where the failure began:
#: cause    it names the fault.
#: symptom  a process failed by itself, and a later message of that process may say why.
#: stop     the job was ended from outside, so the errors after it are effects.
#: timeout  a rank gave up waiting, so the errors after it are effects.
#: echo     a rank noticed that another is gone.
#: exit     a launcher or a wrapper passes on another process's failure.
Role = Literal["cause", "symptom", "stop", "timeout", "echo", "exit"]


@dataclass(frozen=True)
class Failure:
    """One kind of error message, and what it says about the cause."""

    code: str
    role: Role
    #: Searched for in a line in lower case. Every match must hold one of `CUES`.
    pattern: re.Pattern[str]
    #: Most likely first. Without any, the usual advice for `code` in `gradwire.findings` holds.
    causes: tuple[str, ...] = ()
    #: Whether only a process's supervisor or the system prints it, so that nothing can catch it.
    final: bool = False
    #: Whether tools log it as a warning although they cannot go on.
    as_warning: bool = False


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_HOST_MEMORY = (
    "The host's memory ran out, or the job's limit on it. Use fewer DataLoader workers and a "
    "smaller prefetch_factor, or ask for more, as with Slurm's --mem.",
    "Each rank loads the whole data set or checkpoint at once. Map it from disk, or load in turn.",
    "Memory grows with each step, as with a list of losses that keeps their graphs.",
)
_EXIT_CODE = r"(?:exit(?:ed with)? ?(?:code|status)|return ?code)[ :=]{0,6}"
_BY_SIGNAL = r"(?:with|on|by|got|received) (?:<signals\.|signal:? )"

#: The first that matches a line counts.
FAILURES = (
    Failure(
        "loader_died",
        "cause",
        _any(
            r"insufficient shared memory|out of shared memory|killed by signal: bus error",
            r"unable to (?:write to file|allocate shared memory\S* for file) </torch_",
            r"error while creating shared memory segment",
        ),
        (
            "/dev/shm is too small for the batches in flight. In Docker, add --shm-size=8g or "
            "--ipc=host. In Kubernetes, mount a memory-backed emptyDir there.",
            "Lower the DataLoader's num_workers and prefetch_factor.",
        ),
    ),
    Failure(
        "loader_died",
        "symptom",
        _any(
            r"dataloader worker \(pid.{0,80}(?:signal(?!: (?:term|hang|inter))|exited unexp)",
            r"error: (?:dataloader timed out|pin memory thread exited|received 0 items of ancdata)",
            r"unexpected segmentation fault encountered in worker",
        ),
        (
            "The system killed a loading process for its memory. Lower num_workers, and keep the "
            "data set's index in NumPy arrays, since each process ends up copying Python lists.",
            "A decoder crashed or hung on one sample. Run with num_workers=0 to see its error.",
            "Too many files are open. Raise ulimit -n.",
        ),
    ),
    Failure(
        "out_of_memory",
        "cause",
        _any(
            r"oom[-_ ]?kill|exceeded (?:job |step )?memory limit|task \d+: out of memory",
            r"out of memory: kill(?:ed)? process|term_memlimit|state: out_of_memory",
            r"killed due to the node running low on memory|job killed: v?mem ",
        ),
        _HOST_MEMORY,
        final=True,
    ),
    Failure(
        "out_of_memory",
        "cause",
        _any(
            r"can(?:no|')t allocate memory|(?<![a-z])_?(?:array)?memoryerror(?::|\s*$)",
            r"std::bad_alloc|defaultcpuallocator: not enough memory|paging file is too small",
        ),
        _HOST_MEMORY,
    ),
    Failure(
        "out_of_memory",
        "cause",
        _any(
            r"(?:cuda|hip|mps backend|xpu|npu|error|failure|failed)\b.{0,40}out of memory",
            r"outofmemoryerror|out_of_memory|oom when alloc|ran out of memory|status_alloc_failed",
            r"resource_?exhausted(?:error)?: |out of memory error|does not fit in memory",
        ),
    ),
    Failure(
        "disk_full",
        "cause",
        _any(
            r"no space left on device|disk quota exceeded|not enough space on the disk",
            r"pytorchstreamwriter failed writing file|enforce fail at .{0,60}unexpected pos \d",
        ),
        (
            "Checkpoints or caches filled the disk or the quota. Look at df -h and df -i, keep "
            "fewer checkpoints, and check that the last one is whole.",
            "A small /tmp or home folder holds the caches. Point TMPDIR and HF_HOME elsewhere.",
        ),
    ),
    Failure(
        "address_in_use",
        "cause",
        _any(
            r"address already in use|eaddrinuse|failed to listen on any local network address",
            r"only one usage of each socket address",
        ),
        (
            "Another job on this host has the port. Choose another with --master-port, or use "
            "torchrun --standalone, which takes a free one.",
            "Processes of an earlier run still live. Find them with ss -ltnp, and end them.",
            "Two processes both take themselves for rank 0. Start the job with one launcher only.",
        ),
    ),
    Failure(
        "unused_parameters",
        "cause",
        _any(r"expected to have finished reduction", r"which did not receive grad for rank"),
        (
            "Some parameters did not take part in the loss, so DDP waits for their gradients. Set "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL to name them, then freeze or remove them.",
            "If they are used in some steps only, pass find_unused_parameters=True to DDP.",
        ),
    ),
    Failure(
        "unused_parameters",
        "cause",
        _any(r"error: .{0,60}has parameters that were not used in producing the loss"),
        ("Freeze or remove those parameters, or use strategy='ddp_find_unused_parameters_true'.",),
    ),
    Failure(
        "marked_ready_twice",
        "cause",
        _any(r"mark a variable ready only once|has been marked as ready twice"),
        (
            "Reentrant checkpointing runs backward more than once for a parameter. Pass "
            "use_reentrant=False to checkpoint(), or static_graph=True to DDP.",
            "A parameter is used outside forward(), or backward() runs twice for one forward.",
        ),
    ),
    Failure(
        "device_assert",
        "cause",
        _any(
            r"device-side assert triggered|cudaerrorassert",
            r"thread: \[[\d,]+\] assertion .{0,200}failed",
        ),
        (
            "A label or a token is out of range. Check that labels lie in 0 to classes - 1, and "
            "that no token or position is beyond its embedding.",
            "A probability is NaN or outside 0 to 1, as in BCELoss. Use BCEWithLogitsLoss.",
            "The traceback points at a later call. Run with CUDA_LAUNCH_BLOCKING=1, or on the CPU.",
        ),
    ),
    Failure(
        "device_error",
        "cause",
        _any(
            r"illegal memory access|unspecified launch failure|uncorrectable (?:ecc|nvlink) error",
            r"error: (?:misaligned address|an illegal instruction)",
        ),
        (
            "A kernel read or wrote out of bounds. Run with CUDA_LAUNCH_BLOCKING=1 to find it.",
            "If it follows one GPU, that GPU is faulty. Look for Xid lines in dmesg.",
        ),
    ),
    Failure(
        "loss_scale_collapse",
        "cause",
        _any(r"minimum loss scale reached|loss scale already at minimum"),
        as_warning=True,
    ),
    Failure(
        "nan",
        "cause",
        _any(
            r"loss (?:is|became|was) (?:nan|inf\w*|not finite).{0,60}(?:stop|exit|abort|diverg)",
            r"loss became infinite or nan|nan loss during training|diverged with loss = nan",
            r"invalid loss, terminating|returned nan values in its|found (?:nan|inf) in local",
            r"(?:error|exception): .{0,80}(?:loss|gradient).{0,40}\b(?:nan|non-finite)\b",
            r"(?:error|exception): .{0,40}\bnan\b.{0,30}(?:loss|gradient)",
            r"\bnan\b.{0,30}\b(?:stopping|terminating|aborting) (?:the )?training",
        ),
        as_warning=True,
    ),
    Failure(
        "diverged",
        "cause",
        _any(
            r"(?<!if )(?<!the )\b(?:training|model|loss|run) (?:has |is )?(?:diverged|exploded)",
            r"(?<!if )the (?:training|model|loss) (?:has )?(?:diverged|exploded)",
            r"divergence detected|loss is (?:probably )?exploding",
        ),
        as_warning=True,
    ),
    Failure(
        "lost_worker",
        "timeout",
        _any(
            r"watchdog caught collective|collective operation timeout|watchdog got stuck",
            r"timed out waiting \d+ms for (?:recv|send)|socket timeout|wait timeout after \d",
            r"waiting for remainder of ranks|has not pushed for step|failed to pass monitoredbarr",
            r"timed out (?:initializing process group|after \d+ seconds waiting for clients)",
            r"client socket has timed out|rendezvoustimeouterror|gloo[/:].{0,80}timeout",
        ),
        (
            "One rank never reached this call. Look at the ranks that print no timeout: one may "
            "have crashed, or may still be saving, evaluating or loading data.",
            "Ranks have different numbers of batches, or take different branches. Use "
            "gradwire.data.ShardSampler, and make the same collective calls on every rank.",
            "If it happens at the start, the hosts cannot reach each other. Check MASTER_ADDR, "
            "the firewall and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.",
        ),
        as_warning=True,
    ),
    Failure(
        "lost_worker",
        "echo",
        _any(
            r"nccl error|nccl(?:remote|system|internal|unhandledcuda)error|distnetworkerror",
            r"nccl communicator was aborted|some nccl operations have failed or timed out",
            r"connection (?:closed|reset) by (?:remote )?peer|rendezvousconnectionerror",
            r"horovod has been shut down|horovodinternalerror|connectfullmesh failed",
        ),
    ),
    Failure(
        "lost_worker",
        "cause",
        _any(r"due to node failure|node failure on "),
        ("A host failed. Resume from the last checkpoint on other hosts.",),
        final=True,
    ),
    Failure(
        "cancelled",
        "stop",
        _any(r"cancelled .{0,40}due to time limit|job killed: walltime|term_runlimit"),
        ("The job reached its time limit. Ask for more, or resume from the last checkpoint.",),
        final=True,
    ),
    Failure(
        "cancelled",
        "stop",
        _any(
            r"\*\*\* (?:job|step) .{0,80}cancelled|\bkeyboardinterrupt\b|gradwire: stopped by sig",
            r"signalexception|received \S+ death signal|gradwire: interrupted",
            rf"{_BY_SIGNAL}(?:sig)?(?:term|hup|hangup|int)|received sig(?:term|hup|int)\b",
            rf"sig(?:term|hup)\b.{{0,40}}received|termination signal|{_EXIT_CODE}(?:-15|143)\b",
        ),
        (
            "A person or the scheduler ended the job. If nobody meant to, look for pre-emption or "
            "a closed terminal, and resume from the last checkpoint.",
        ),
        final=True,
    ),
    Failure(
        "out_of_memory",
        "symptom",
        _any(
            rf"{_EXIT_CODE}(?:-9|137)\b|{_BY_SIGNAL}(?:9|sigkill)\b|signal 9 \(sigkill\) received",
            r"^\W*killed\s*$|\bline \d+: +\d+ killed\b|task \d+: killed|[\])]killed\s*$",
        ),
        (*_HOST_MEMORY, "Somebody sent SIGKILL. dmesg says whether it was the OOM killer."),
        final=True,
    ),
    Failure(
        "crash",
        "symptom",
        _any(
            r"segmentation fault|\(core dumped\)|fatal python error|gradwire: error: ",
            rf"\] check failed: |\.py: error: |{_EXIT_CODE}-11\b|{_BY_SIGNAL}(?:11|sigsegv)\b",
        ),
        final=True,
    ),
    Failure(
        "crash",
        "exit",
        _any(
            rf"{_EXIT_CODE}-?[1-9]|non-zero exit status|childfailederror|processraisedexception",
            r"process \d+ terminated with|exited on signal \d|terminate called after throwing",
        ),
        final=True,
    ),
    Failure("crash", "exit", _any(r"caught \w+ in (?:dataloader worker|replica|pin memory)")),
)
#: Any other exception. It is searched for in the line as it is, and a metric's value is no message.
EXCEPTION = Failure(
    "crash",
    "symptom",
    re.compile(r"(?:\b[A-Z]\w{0,60}Error|\b\w{0,60}Exception)(?::\s(?!\s*-?\d+\.\d)|:?\s*$)"),
)
#: A line that holds none of these is not searched.
CUES = (
    *("error", "exception", "fail", "kill", "cancel", "interrupt", "exit", "return"),
    *("mem", "oom", "alloc", "exhaust", "space", "quota", "in use", "inuse", "socket", "too small"),
    *("reduction", "receive grad", "ready", "assert", "launch"),
    *("scale", "nan", "loss is", "finite"),
    *("diverg", "explod", "watchdog", "timeout", "timed out", "remainder", "pushed", "peer"),
    *("abort", "shut down", "runlimit", "fault", "dumped", "terminat", "caught"),
    *("stop", "unexpected pos", "sig"),
)
