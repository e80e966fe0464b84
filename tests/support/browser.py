"""Headless Chromium with no network, driven over its debugging pipe."""

import base64
import json
import os
import subprocess

_FLAGS = ("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe")


class Browser:
    """One tab, controlled through the Chrome DevTools Protocol."""

    def __init__(self, folder):
        (child_input, self._commands), (answers, child_output) = os.pipe(), os.pipe()
        self._answers, self._unread = answers, b""
        moved = f'exec "$@" 3<&{child_input} 4>&{child_output}'
        command = ("unshare", "--net", "bash", "-c", moved, "bash", "chromium", *_FLAGS)
        self._process = subprocess.Popen(
            [*command, "--window-size=1200,1000", f"--user-data-dir={folder / 'profile'}"],
            pass_fds=(child_input, child_output),
            stderr=subprocess.DEVNULL,
        )
        os.close(child_input)
        os.close(child_output)
        self.events, self._session = [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Network", "Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def _next(self):
        while b"\0" not in self._unread:
            more = os.read(self._answers, 1 << 16)
            assert more, "Chromium has exited"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._next()):
            pass
        return answer["result"]

    def open(self, path):
        self.call("Page.navigate", url=path.as_uri())
        while self.value("location.protocol + document.readyState") != "file:complete":
            pass

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer["result"].get("value")

    def mouse(self, kind, x, y, clicks=1):
        button = {"button": "left", "clickCount": clicks} if kind != "Moved" else {}
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, **button)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def box(self, element):
        """Where the element of a JavaScript expression is in the window."""
        return self.value(f"{element}.getBoundingClientRect().toJSON()")

    def click(self, element):
        self.value(f"{element}.scrollIntoView({{block: 'center'}})")
        box = self.box(element)
        for kind in ("Pressed", "Released"):
            self.mouse(kind, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def screenshot(self, path, **options):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot", **options)["data"]))

    def told(self, method):
        """The parameters of each event with this method name that has been received."""
        return [event["params"] for event in self.events if event.get("method") == method]

    def close(self):
        os.close(self._commands)  # at which it exits
        self._process.wait(30)
        os.close(self._answers)
