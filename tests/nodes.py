"""A Ray cluster on this machine, whose nodes are in namespaces that have no route out.

Ray's head asks cloud metadata addresses as it starts, even with usage reports off. So tests and
benchmarks start Ray, and any driver, only through this file. `ray stop` would end every Ray process
on the machine, so each node has its own process ids, and ends with its first process.
"""

import contextlib
import ipaddress
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
_INSIDE = [ipaddress.ip_network(own) for own in ("10.77.0.0/24", "127.0.0.0/8")]
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # Or any other test would starve them.
    "FFN_LAB_OFFLINE": "1",
    "PYTHONPATH": str(ROOT),
    # So that the head misses a node within seconds.
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}
_UNTIL_DEAD = f"""
import ray, sys, time
ray.init("{ADDRESS}")
while any(node["Alive"] and node["NodeManagerAddress"] == sys.argv[1] for node in ray.nodes()):
    time.sleep(0.2)
"""


def can_be_made():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    trial = [*_UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def ways_out(routes):
    """Those of `ip -json route` that lead anywhere but to the cluster's own nodes."""

    def stays_inside(route):
        if route["dst"] == "default" or "gateway" in route:
            return False
        to = ipaddress.ip_network(route["dst"])
        if to.version == 6:
            return to.is_loopback or to.is_link_local or to.is_multicast
        return any(map(to.subnet_of, _INSIDE))

    return [route for route in routes if not stays_inside(route)]


class Node:
    """It has its own network, host name, processes, home and temporary folder."""

    def __init__(self, root, name, address, mounts, environment):
        self.name, self.address, self.home = name, address, root / name
        self.home.mkdir()
        seen = root / "home"  # Ray wants the same temporary folder on every node.
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_CACHE"))}
        places = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(seen))
        self._environment = kept | _ENVIRONMENT | places | environment
        self._environment["FFN_LAB_CACHE"] = str(seen / "cache")
        steps = [["hostname", name], ["ip", "link", "set", "lo", "up"]]
        steps += [["ip", "address", "add", address, "dev", "lo"]]
        steps += [["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]]
        steps += [["mount", "--bind", own, at] for at, own in ({seen: self.home} | mounts).items()]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        # `cat` ends with this process, however that ends, and the whole node with it.
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", f"{script} && echo up && cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert (said := self._holder.stdout.readline()) == b"up\n", said
        (self._first,) = psutil.Process(self._holder.pid).children()
        self.pid = self._first.pid

    def ip(self, *words):
        return subprocess.check_output([*self._entering(), "ip", *map(str, words)], text=True)

    def popen(self, *command, env=None, **options):
        """Every program of a node starts here, after the proof that it can reach nothing else."""
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        for family in ("-4", "-6"):
            routes = json.loads(self.ip("-json", family, "route", "show", "table", "all") or "[]")
            assert not ways_out(routes), routes
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*self._entering(), *map(str, command)],
            env=self._environment | (env or {}),
            **pipes | options,
        )

    def lab(self, *arguments, env=None):
        return self.popen(sys.executable, ROOT / "run.py", *arguments, env=env)

    def ray(self, *words):
        log = self.home / "ray.log"  # A pipe would stay open in the processes that it leaves.
        with log.open("w") as file:
            command = [sys.executable, "-m", "ray.scripts.scripts", *words]
            # Linux shares the cores among sessions, so each node gets a share of its own.
            started = self.popen(*command, stdout=file, stderr=file, start_new_session=True)
            status = started.wait(200)
        assert status == 0, log.read_text()

    def start_ray(self, *flags):
        own = [f"--node-ip-address={self.address}", f"--object-store-memory={2**28}"]
        self.ray("start", *own, *flags)

    def processes(self):
        """Its processes that Ray started, and their children."""
        return self._first.children(recursive=True)

    def kill(self):
        """As a power cut would."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._holder.stdin.close()
        self._holder.wait()

    def _entering(self):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid"]


class Cluster(contextlib.ExitStack):
    """Only its head sees `files`. Every other node has a folder of its own in that place."""

    def __init__(self, environment=None):
        super().__init__()
        # pytest's folders are too long for the paths of Ray's sockets.
        self._root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="n")))
        self._environment, self._count = environment or {}, 0
        self.files = self._root / "files"
        for folder in (self.files, self._root / "home"):
            folder.mkdir()
        self.head = self._node("head", {})
        self.head.ray("get-auth-token", "--generate")

    def start(self, *flags):
        self.head.start_ray("--head", "--include-dashboard=false", *flags)

    def files_of(self, name):
        """What that node sees at the path of `files`."""
        (folder := self._root / f"{name}_files").mkdir(exist_ok=True)
        return folder

    def wire(self, name, mounts=None):
        """A machine with a cable to the head. `mounts` has, for a path, what it sees there."""
        node = self._node(name, {self.files: self.files_of(name)} | (mounts or {}))
        shutil.copytree(self.head.home / ".ray", node.home / ".ray")  # The token.
        link = f"to{self._count}"
        self.head.ip("link", "add", link, "type", "veth", "peer", "name", "head")
        # The head's own `ip` cannot name a process outside its namespace of ids.
        move = ["ip", "link", "set", "dev", "head", "netns", str(node.pid)]
        subprocess.check_call(["nsenter", f"--target={self.head.pid}", "--net", *move])
        for own, device, other in ((self.head, link, node), (node, "head", self.head)):
            own.ip("link", "set", "dev", device, "up")
            own.ip("route", "add", other.address, "dev", device, "src", own.address)
        return node

    def join(self, name, *flags, mounts=None):
        node = self.wire(name, mounts)
        node.start_ray(f"--address={ADDRESS}", *flags)
        return node

    def remove(self, node):
        """Kill it, and wait until the head has noticed."""
        node.kill()
        waiting = self.head.popen(sys.executable, "-c", _UNTIL_DEAD, node.address)
        assert waiting.communicate(timeout=100) and not waiting.returncode

    def _node(self, name, mounts):
        self._count += 1
        address = str(ipaddress.ip_address(HEAD) + self._count - 1)
        node = Node(self._root, name, address, mounts, self._environment)
        self.callback(node.kill)
        return node
