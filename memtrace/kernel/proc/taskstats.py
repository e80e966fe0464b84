"""Reads a process's peak RSS and its swap and block I/O delays through taskstats, for memtop."""

from collections.abc import Mapping
from pathlib import Path

from pyroute2.netlink import NLM_F_REQUEST
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.taskstats import TASKSTATS_CMD_GET, TaskStats, tcmd

from memtrace.kernel import privilege

_DELAYACCT_SYSCTL = Path("/proc/sys/kernel/task_delayacct")


class TaskstatsSocket:
    """A taskstats netlink socket. If it fails, queries return None and `obstacle` says why."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._socket = TaskStats()
        try:
            self._socket.bind()
        except (NetlinkError, OSError):
            self.obstacle = "no taskstats here: it needs CONFIG_TASKSTATS and the host's network"
        if not privilege.has(privilege.Capability.NET_ADMIN):
            self.obstacle = "taskstats needs CAP_NET_ADMIN"

    @property
    def delay_obstacle(self) -> str | None:
        """Why delays are unavailable, or None if they are available."""
        if not _DELAYACCT_SYSCTL.exists():
            return self.obstacle or "this kernel lacks CONFIG_TASK_DELAY_ACCT"
        if _DELAYACCT_SYSCTL.read_text().strip() == "0":
            return self.obstacle or "delay accounting is off (sysctl kernel.task_delayacct=1)"
        return self.obstacle

    def _query(self, scope: str, pid: int) -> Mapping[str, int] | None:
        request = tcmd()
        request["cmd"], request["version"] = TASKSTATS_CMD_GET, 1
        request["attrs"].append([f"TASKSTATS_CMD_ATTR_{scope}", pid])
        try:
            (reply,) = self._socket.nlm_request(request, self._socket.prid, NLM_F_REQUEST)
        except NetlinkError:  # The task has exited.
            return None
        stats: Mapping[str, int] = reply.get_nested(
            f"TASKSTATS_TYPE_AGGR_{scope}", "TASKSTATS_TYPE_STATS"
        )
        return stats

    def peak_rss(self, pid: int) -> int | None:
        """The process's peak RSS in bytes. The kernel reports it only in a per-thread reply."""
        stats = None if self.obstacle else self._query("PID", pid)
        return stats["hiwater_rss"] << 10 or None if stats else None

    def delays(self, pid: int) -> tuple[int, int] | None:
        """Nanoseconds that all its threads have waited for swap-in, and for block I/O."""
        stats = None if self.delay_obstacle else self._query("TGID", pid)
        return (stats["swapin_delay_total"], stats["blkio_delay_total"]) if stats else None

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()
