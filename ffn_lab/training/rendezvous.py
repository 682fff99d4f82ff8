"""Joins the workers of TF_CONFIG, or says in bounded time which one is missing."""

import contextlib
import faulthandler
import socket
import time

import tensorflow as tf

from ffn_lab.errors import RunError, first_line

Address = tuple[str, int]
_JOINED: dict[object, tf.distribute.Strategy] = {}


def join(
    worker: int, addresses: list[Address], timeout: float, kind: str
) -> tf.distribute.Strategy:
    """A process joins once. Its later runs share the strategy, whose server holds the port."""
    place = (worker, *addresses)
    if place not in _JOINED:
        _JOINED[place] = _join(worker, addresses, timeout, kind)
    return _JOINED[place]


def _join(
    worker: int, addresses: list[Address], timeout: float, kind: str
) -> tf.distribute.Strategy:
    # TensorFlow waits for ever, holding the interpreter's lock. So the workers meet first.
    _wait_for_all(worker, addresses, timeout)
    # Left to itself, TensorFlow sums over a ring on gRPC, even between GPUs.
    ways = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        timeout_seconds=timeout, implementation=ways.NCCL if kind == "GPU" else ways.RING
    )
    # For a worker that dies in between, only a watchdog outside the interpreter can end the wait.
    faulthandler.dump_traceback_later(timeout + 30, exit=True, file=2)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except (tf.errors.OpError, RuntimeError) as error:
        raise RunError(f"Cannot join the workers in TF_CONFIG: {first_line(error)}.") from error
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all(worker: int, addresses: list[Address], timeout: float) -> None:
    """Each listens on its own port, as TensorFlow will next, until it has reached every other."""
    host, port = addresses[worker]
    deadline = time.monotonic() + timeout
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        listener = socket.create_server(
            ("", port),
            family=family,
            backlog=len(addresses),
            dualstack_ipv6=family == socket.AF_INET6,
        )
    except (OSError, OverflowError) as error:
        raise RunError(f"Cannot listen on {host}:{port}, as TF_CONFIG asks: {error}.") from error
    with listener:
        for address in addresses:
            while not _answers(address):
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The worker at {address[0]}:{address[1]} did not appear within "
                        f"{timeout:g} s. Start all workers, or raise runtime.worker_timeout."
                    )
                time.sleep(0.2)


def _answers(address: Address) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=2):
        return True
    return False
