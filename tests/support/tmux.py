"""A terminal to type into and look at: a tmux server of the test's own, with a shell."""

import shlex
import subprocess
import time


class Tmux:
    def __init__(self, folder, width=80, height=24):
        self._command = ("tmux", "-u", "-f", "/dev/null", "-S", folder / "tmux")
        shell = "env PS1='shell> ' LANG=C.UTF-8 HISTFILE= bash --norc"
        self.do("new-session", "-d", "-x", width, "-y", height, shell)
        self.wait_for("shell>")

    def do(self, *arguments):
        return subprocess.check_output([*map(str, (*self._command, *arguments))], text=True)

    def run(self, *command):
        self.press(f"clear; {shlex.join(map(str, command))}", "Enter")

    def press(self, *keys):
        for key in keys:
            self.do("send-keys", "--", key)
            time.sleep(0.03)  # or an Escape would start a sequence

    def state(self, name):
        return self.do("display-message", "-p", f"#{{{name}}}").strip()

    def lines(self, *options):
        return self.do("capture-pane", "-p", *options).splitlines()

    def wait_for(self, wanted, seconds=30):
        """The screen's lines, once they hold a text or satisfy a function."""
        deadline = time.monotonic() + seconds
        while True:
            lines = self.lines()
            if wanted(lines) if callable(wanted) else wanted in "\n".join(lines):
                return lines
            assert time.monotonic() < deadline, "\n".join([f"no {wanted!r} in:", *lines])
            time.sleep(0.05)

    def close(self):
        self.do("kill-server")
