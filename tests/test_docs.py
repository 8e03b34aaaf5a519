"""The manual's links, and the commands of its walk-through."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import jobs
from gradwire.bench import network

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings. It numbers those that repeat."""
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    names = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{n}-{names[:at].count(n)}" if n in names[:at] else n for at, n in enumerate(names)}


def links(page):
    """Each relative link's file and anchor."""
    targets = [link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", prose(page))]
    return [((page.parent / (path or page.name)).resolve(), name) for path, _, name in targets]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links(PAGES[0])}
    assert {page.resolve() for page in PAGES[1:]} - linked == set()


def test_the_pages_that_code_cites_exist():
    files = [path for folder in ("src", "tools") for path in ROOT.glob(f"{folder}/**/*.py")]
    text = "".join(path.read_text() for path in (*files, *ROOT.glob("examples/*.*")))
    cited = set(re.findall(r"docs/[\w-]+\.md", text))
    assert cited and [name for name in cited if not (ROOT / name).exists()] == []


def walkthrough_script(host):
    """All of the page's commands for one host, but the installation, which needs a network."""
    install, *blocks = re.findall(
        r"(?s)```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text()
    )
    assert "pip install ." in install
    places = ("# On both hosts", f"# On host {host}")
    assert all(re.match("# On (both hosts|host [01])", block) for block in blocks)
    return "".join(block for block in blocks if block.startswith(places))


def start_on(net, host, folder):
    """A host has the page's interface, a link of 1 Gbit/s and a folder of its own."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    setup = f"""
        ip link set {network.INTERFACE} down
        ip link set {network.INTERFACE} name eth0 up
        tc qdisc add dev eth0 root tbf rate 1gbit burst 256kb latency 200ms
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    with open(folder / "output", "w") as output:
        return subprocess.Popen(
            [*net.prefix(host), "bash", "-eo", "pipefail", "-c", setup + walkthrough_script(host)],
            cwd=folder,
            # Both hosts share this machine's cores.
            env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_walkthrough_runs_on_two_hosts(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    with jobs.hosts(2) as net:
        shells = [start_on(net, host, folder) for host, folder in enumerate(folders)]
        try:
            statuses = [shell.wait(140) for shell in shells]
        finally:
            for shell in shells:
                # torchrun passes this signal on to its workers.
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
                shell.wait()
    first, second = ((folder / "output").read_text() for folder in folders)
    assert statuses == [0, 0], first + second
    for line in ("2 ranks on 2 hosts", "Verdict: all is well.", "The plan has settled.", "Healthy"):
        assert line in first
    page = (folders[0] / "report.html").read_text()
    assert "Where did the step go?" in page and "examples/ddp_loop.py" in page
    assert not (folders[1] / "report.html").exists()
