import os

import pytest
import torch.distributed as dist
from hypothesis import settings

from ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _leave_no_job():
    """A command that runs in this process joins a job of one, and keeps Gloo on loopback.

    Later tests would find the job, and their processes would inherit the interface.
    """
    before = dict(os.environ)
    yield
    for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - before.keys():
        os.environ.pop(name, None)
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks():
    """A pool for each file, since timing decides which files share one of pytest's workers."""
    pool = Ranks()
    yield pool
    pool.stop()
