"""Which of the cluster's nodes a study can use, as they come and go."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ffn_lab.errors import InputError, first_line
from ffn_lab.studies.executors.remote import inspection
from ffn_lab.studies.executors.remote.placement import Node
from ffn_lab.system.console import say, warn

_SECONDS_TO_INSPECT = 20  # A node that takes longer counts as one that joins later.
ray.cloudpickle.register_pickle_by_value(sys.modules[inspection.__name__])


def alive() -> list[Node]:
    """A node goes by its host's name, as in a local study, unless another has the same."""
    nodes = ray.nodes()
    hosts = Counter(
        {node["NodeManagerAddress"]: node["NodeManagerHostname"] for node in nodes}.values()
    )
    return [
        Node(
            id=node["NodeID"],
            name=(host := node["NodeManagerHostname"])
            + f" ({node['NodeManagerAddress']})" * (hosts[host] > 1),
            cores=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            memory=node["Resources"].get("memory", 0),
        )
        for node in nodes
        if node["Alive"]
    ]


def on(node: Node) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


class Roster:
    """Before the study begins, a node with a problem stops it. Later, that node is left out."""

    def __init__(self, fits: Callable[[Node], object], fingerprints: Mapping[str, str]) -> None:
        self.has_begun = False
        self._fits, self._expected = fits, (inspection.versions(), fingerprints)
        self._inspect = ray.remote(num_cpus=0)(inspection.problem)
        self._inspections: dict[Node, Future[str | None]] = {}
        self._usable: list[Node] = []
        self._left_out: set[Node] = set()
        self.usable()
        wait(self._inspections.values(), _SECONDS_TO_INSPECT)

    @property
    def is_inspecting(self) -> bool:
        return bool(self._inspections)

    def usable(self) -> list[Node]:
        """It asks Ray, and never waits for a node."""
        present = alive()
        for node in [node for node in self._usable if node not in present]:
            self._usable.remove(node)
            warn(f"The node {node.name} has left the cluster.")
        for node in set(present) - {*self._usable, *self._left_out, *self._inspections}:
            if self._fits(node):
                task = self._inspect.options(scheduling_strategy=on(node))
                self._inspections[node] = task.remote(*self._expected).future()
            else:
                self._left_out.add(node)
                if node.cores or node.gpus:
                    say(f"The node {node.name} has too few GPUs or cores, and gets no trials.")
        for node in [node for node, own in self._inspections.items() if own.done()]:
            self._admit(node, self._inspections.pop(node))
        return list(self._usable)

    def refuse(self, node: Node, problem: str) -> None:
        if not self.has_begun:
            raise InputError(f"On the node {node.name}: {problem}")
        self.leave_out(node, problem)

    def leave_out(self, node: Node, problem: str) -> None:
        if node not in self._left_out:
            warn(f"The node {node.name} is left out of the study: {problem}")
        self._left_out.add(node)
        self._usable = [other for other in self._usable if other != node]

    def _admit(self, node: Node, inspected: Future[str | None]) -> None:
        if error := inspected.exception():
            self.leave_out(node, f"Ray cannot run a task on it ({first_line(error)}).")
        elif problem := inspected.result():
            self.refuse(node, problem)
        else:
            self._usable.append(node)
            if self.has_begun:
                say(f"The node {node.name} has joined the study.")
