"""memtrace advise: prints findings with their remedies, and with --try measures one of them."""

import contextlib
import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from memtrace.analysis.advice.advisor import AdviceReport
from memtrace.analysis.advice.collector import DRAIN_SECONDS
from memtrace.analysis.advice.huge_pages.trial import Trial
from memtrace.cli import options, values
from memtrace.cli.advising import SessionAdvisor, fields_of
from memtrace.cli.exports import files
from memtrace.cli.output import Output, names_stdout, open_output, partial_result_error
from memtrace.cli.session import Session, session
from memtrace.cli.status import say
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.query import LATE_HALVING_TIMES, Query, Target
from memtrace.render.advice.json import advice_document
from memtrace.render.advice.text import advice_lines

_LONGEST_INTERVAL = 20  # seconds; each one estimates waiting and resolves every name anew
_TRIAL_SECONDS = 5.0  # the default --duration of each of the two runs of --try
_EXAMPLES = """Unless -e is given, page faults are sampled beside the usual source.

examples:
  sudo memtrace advise -p 1234 --duration 10
  sudo memtrace advise -p 1234 --try
  sudo memtrace advise -g -- ./program
  memtrace advise -i perf.data --json
  memtrace advise -i perf.data --html advice.html
"""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES
    options.add_target(parser)
    options.add_sampling(parser)
    options.add_stacks(parser, implied=True)
    # fmt: off
    parser.add_argument("--try", action="store_true", dest="tries",
        help="with -p: CHANGE the process, by putting the first huge_pages finding on huge pages, "
             "and measure the gain. It samples for --duration (default: 5) before and after")
    add = parser.add_argument_group("output").add_argument
    add("--top", type=values.number(0), default=10, metavar="N",
        help="findings to print; 0 for all (default: %(default)s)")
    # fmt: on
    add("--json", action="store_true", help="all findings, as JSON")
    files.add_options(add)
    options.add_output_file(add)


def _collect(args: Namespace, current: Session, exports: files.Exports) -> AdviceReport:
    """Run the session to its end."""
    query = Query(
        fields_of(args, current.run),
        options.filter_of(args),
        weight=True,
        interval=None if current.run.target.file else DRAIN_SECONDS,
        places=not args.json,
        probe=args.probe,
        runtime_debug_info=False,  # Reading it takes seconds, and no remedy changes that code.
    )
    query = replace(query, halve_at=LATE_HALVING_TIMES, max_delay=_LONGEST_INTERVAL)
    info = current.start(exports.widen(current, query), ["stack"] if args.stacks else [])
    exports.start(current, info, has_advice=True)
    collector = SessionAdvisor(args, current, info)
    with collector.watching():
        for batch in exports.batches():
            collector.add(batch.samples)
    advice, pages = collector.advice(), collector.advisor.pages()
    accounting = (current.accounting, collector.fault_accounting)
    return AdviceReport(info, advice, pages, *accounting, current.was_stopped)


def _write(args: Namespace, output: Output, report: AdviceReport, trial: Trial | None) -> None:
    if args.json:
        output.write_lines([json.dumps(advice_document(report, trial), indent=1)])
    else:
        output.write_lines(advice_lines(report, trial, args.top, output.width))


def _check_trial_options(args: Namespace, target: Target) -> None:
    others = (target.tids, target.comms, target.cgroup, target.cpus, target.command, target.file)
    if not target.pids or any(others):
        raise UsageError("--try changes a running process; name it with -p, and no other target")
    if args.html:
        raise UsageError(
            "--try samples twice, and a page shows one run; drop one of the two options"
        )
    is_filtered = args.filter or len(args.type) < 2 or args.all_user or args.all_kernel
    if is_filtered or not args.probe or set(args.event or ["timer"]) - {"auto", "timer"}:
        raise UsageError("--try compares all of the timer's samples; drop what selects among them")


def _run_with_trial(args: Namespace, target: Target) -> int:
    from memtrace.analysis.advice.huge_pages.experiment import CollapseExperiment

    _check_trial_options(args, target)
    target, args.event = replace(target, duration=target.duration or _TRIAL_SECONDS), ["timer"]

    def sample(is_last: bool = True) -> AdviceReport:
        with session(args, target, is_last=is_last) as current:
            return _collect(args, current, files.Exports(args, {}))

    with open_output(args.output) as output, contextlib.ExitStack() as stack:
        experiment = CollapseExperiment(target.pids, stack, say)
        report = sample(is_last=False)
        try:
            trial = experiment.run(report, sample)
        except MemtraceError:  # The advice is still valid, so print it before the error.
            _write(args, output, report, None)
            output.publish()
            raise
        _write(args, output, report, trial)
    return 0


def run(args: Namespace) -> int:
    """Sample a target or read a recording, and print the findings."""
    claims_stdout = (args.json and names_stdout(args.output)) or files.claims_stdout(args)
    target = options.target_of(args, claims_stdout=claims_stdout)
    if args.tries:
        return _run_with_trial(args, target)
    with (
        open_output(files.text_path(args, args.json), target.file) as output,
        files.open_exports(args, target.file) as exports,
        session(args, target) as current,
    ):
        report = _collect(args, current, exports)
        if output.replaces and current.run.is_cut_short:
            raise partial_result_error(args.output)
        exports.write(report.advice)
        _write(args, output, report, None)
    return current.run.exit_status
