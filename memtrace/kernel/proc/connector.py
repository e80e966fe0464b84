"""Forks, execs and exits on the whole system, from the kernel's netlink process connector.

pyroute2 builds and parses the messages. Its own socket is not used: that blocks, and raises on
the event of a thread that takes a name which is not UTF-8.
"""

import errno
import socket
import struct
from dataclasses import dataclass, field

from pyroute2.netlink import NETLINK_CONNECTOR, NLMSG_DONE
from pyroute2.netlink.connector import cn_proc

from memtrace.kernel.proc import tasks

_SO_RCVBUFFORCE = 33
_BUFFER = 8 << 20  # about 20,000 events; memory is used only for those that are queued
_EVENT_TYPE = struct.Struct(f"={cn_proc.ProcEventMarshal.key_offset}xI")
_WANTED = (cn_proc.PROC_EVENT_FORK, cn_proc.PROC_EVENT_EXEC, cn_proc.PROC_EVENT_EXIT)


@dataclass
class Changes:
    """The process events between two calls of `changes`, by pid."""

    new_images: set[int] = field(default_factory=set)  # It was forked, or called exec.
    ending: set[int] = field(default_factory=set)  # A thread exited, perhaps the last.
    is_whole: bool = True  # False if events were dropped, or there is no connector


class Connector:
    """A subscription to the events. If the kernel refuses it, `obstacle` says why."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._socket: socket.socket | None = None
        if tasks.pid_namespace():
            self.obstacle = "the process connector does not serve pid namespaces"
            return
        try:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            self._socket = socket.socket(socket.AF_NETLINK, kind, NETLINK_CONNECTOR)
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
            self._socket.bind((0, cn_proc.CN_IDX_PROC))
            self._send(cn_proc.PROC_CN_MCAST_LISTEN)
        except OSError:
            self.obstacle = "the process connector needs CAP_NET_ADMIN and the host's network"

    def _send(self, action: int) -> None:
        assert self._socket
        message = cn_proc.proc_event_control()
        message.update(idx=cn_proc.CN_IDX_PROC, val=cn_proc.CN_VAL_PROC, len=4, action=action)
        message["header"]["type"] = NLMSG_DONE
        message.encode()
        self._socket.send(message.data)

    def changes(self) -> Changes:
        """Return the events since the last call."""
        found = Changes(is_whole=not self.obstacle)
        while self._socket and not self.obstacle:
            try:
                data = self._socket.recv(4096)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                found.is_whole = False
                continue
            if (
                len(data) >= _EVENT_TYPE.size
                and (what := _EVENT_TYPE.unpack_from(data)[0]) in _WANTED
            ):
                event = cn_proc.ProcEventMarshal.msg_map[what](data)
                event.decode()
                if what == cn_proc.PROC_EVENT_EXIT:
                    found.ending.add(event["process_tgid"])
                elif what == cn_proc.PROC_EVENT_EXEC:
                    found.new_images.add(event["process_tgid"])
                elif event["child_pid"] == event["child_tgid"]:
                    found.new_images.add(event["child_tgid"])
        return found

    def close(self) -> None:
        """Unsubscribe. Before Linux 6.6, closing the socket does not stop the kernel's events."""
        if self._socket:
            if not self.obstacle:
                self._send(cn_proc.PROC_CN_MCAST_IGNORE)
            self._socket.close()
