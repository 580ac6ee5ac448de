"""Drives headless Chromium through its DevTools pipe. It can reach nothing but the loopback."""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import wait_until

PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser")
if not PROGRAM:
    print("Test skipped: chromium is not installed")
    sys.exit()

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-sandbox",  # which neither root nor most containers can have
]
KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}


class Browser:
    def __init__(self) -> None:
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3, and answers on 4.
        launcher = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self.process = subprocess.Popen(
            [*launcher, PROGRAM, *FLAGS, f"--user-data-dir={self.profile.name}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HOME": self.profile.name},
        )
        self.unread = b""
        self.count = 0
        self.events: list[dict[str, Any]] = []
        self.session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1100, 720)

    def __enter__(self) -> "Browser":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stdin.close()  # which ends it
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        self.process.stdout.close()
        self.profile.cleanup()

    def call(self, method: str, **parameters: object) -> Any:  # noqa: ANN401
        self.count += 1
        command = {"id": self.count, "method": method, "params": parameters} | self.session
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.unread:
                if not (more := self.process.stdout.read1()):
                    raise EOFError("Chromium has ended")
                self.unread += more
            text, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(text)
            if message.get("id") != self.count:
                self.events.append(message)
            elif "error" in message:
                raise RuntimeError(message["error"])
            else:
                return message["result"]

    def run(self, script: str) -> Any:  # noqa: ANN401
        """In the script, $ and $$ find elements."""
        finders = (
            "const $ = s => document.querySelector(s), $$ = s => [...document.querySelectorAll(s)]"
        )
        options = {"awaitPromise": True, "returnByValue": True, "userGesture": True}
        result = self.call("Runtime.evaluate", expression=f"{{{finders}; {script}}}", **options)
        if "exceptionDetails" in result:
            raise RuntimeError(result["exceptionDetails"])
        return result["result"].get("value")

    def wait(self, condition: str) -> None:
        wait_until(lambda: self.run(f"Boolean({condition})"))

    def visit(self, url: str | None = None) -> None:
        """Reloads if there is no URL, and returns before the page is ready."""
        self.run("window.isOld = true")
        self.call(*(["Page.navigate"] if url else ["Page.reload"]), **({"url": url} if url else {}))
        self.wait("!window.isOld && document.readyState === 'complete'")

    def press(self, key: str) -> None:
        fields = {"key": key, "code": key, "windowsVirtualKeyCode": KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def enter(self, text: str) -> None:
        """Types into whatever has the focus."""
        self.call("Input.insertText", text=text)
        self.press("Enter")

    def resize(self, width: int, height: int) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def set_theme(self, theme: str) -> None:
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def take_events(self, method: str) -> list[dict[str, Any]]:
        self.run("0")
        taken = [event["params"] for event in self.events if event.get("method") == method]
        self.events = [event for event in self.events if event.get("method") != method]
        return taken
