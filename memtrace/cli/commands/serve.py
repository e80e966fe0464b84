"""memtrace serve: samples continuously, and publishes the counts as Prometheus metrics."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from memtrace.cli import options, values
from memtrace.cli.session import session
from memtrace.cli.status import say
from memtrace.live.metrics import LONGEST_INTERVAL, OWNERS, DrainOnScrape, Metrics
from memtrace.model.errors import MemtraceError, unknown_name
from memtrace.model.query import Query
from memtrace.model.text import evict_names

_LOOPBACK = "127.0.0.1"
# A service spends its life at the lowest rate, so it gains nothing from a precise first minute.
_HALVE_AT = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_EXAMPLES = """examples:
  sudo memtrace serve
  sudo memtrace serve --listen 127.0.0.1:9464 --by comm,cgroup
"""


def _listen_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(?:\[(.+)\]|([^:/]*)):)?([0-9]{1,5})", text.strip(", "))
    if not match or int(match[3]) > 65535:
        raise ArgumentTypeError(f"expected 127.0.0.1:PORT, [::1]:PORT or PORT, not {text!r}")
    return match[1] or match[2] or _LOOPBACK, int(match[3])


def _label_names(text: str) -> tuple[str, ...]:
    names = text.replace(",", " ").lower().split()
    for name in names or [""]:
        if name not in OWNERS:
            raise ArgumentTypeError(unknown_name("label", name, OWNERS))
    return tuple(dict.fromkeys(names))


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    # fmt: off
    add("--listen", type=_listen_address, default=f"{_LOOPBACK}:9464", metavar="HOST:PORT",
        help="where to serve (default: %(default)s); port 0 takes any")
    add("--by", type=_label_names, default="comm", metavar="comm,cgroup",
        help="whose samples they are, beside page size and node (default: comm)")
    add("--max-series", type=values.number(1), default=1000, metavar="N",
        help="past this many sets of labels, count under `other` (default: %(default)s)")
    # fmt: on
    options.add_target(parser, files=False)
    options.add_sampling(parser)


def run(args: Namespace) -> int:
    """Serve the metrics until a signal arrives or the target exits."""
    host, port = args.listen
    fields = (*(OWNERS[name] for name in args.by), "page_size", "node")
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    with session(args, options.target_of(args), status=False) as current:
        query = Query(fields, options.filter_of(args), weight=True, probe=args.probe)
        query = replace(query, interval=LONGEST_INTERVAL, halve_at=_HALVE_AT)
        estimate = current.run.waiting if args.probe else None
        metrics = Metrics(current.start(query, fields), args.by, args.max_series, estimate)
        drain = DrainOnScrape(current.run.origin.set_interval)
        registry.register(drain)
        registry.register(metrics)
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise MemtraceError(
                f"cannot listen on {host}:{port}: {reason}; change --listen"
            ) from None
        say(f"serving http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
        for batch in current:
            metrics.add(batch)
            evict_names(batch.time)
            if batch.ends_interval:
                drain.interval_was_counted()
    return current.run.exit_status
