"""Runs a chat on a pseudo-terminal, and reads its screen."""

import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import ninfer_cli
from tests.cli.terminal.screen import Screen

HANG_SECONDS = 120
SOURCE = Path(ninfer_cli.__file__).parents[1]
TESTS = Path(__file__).parents[4]


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Chat:
    def __init__(self, folder, arguments, replies, size=(60, 12), stdout=None, **environment):
        import termios

        self.folder, self.screen, self.output = folder, Screen(*size), b""
        (folder / "replies.json").write_text(json.dumps(replies))
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, size[::-1])
        self.modes = lambda: termios.tcgetattr(self.slave)
        self.first_modes = self.modes()
        inherited = {name: value for name, value in os.environ.items() if not re.search("COLOR|^NINFER_NO", name)}
        own = {"PYTHONPATH": f"{SOURCE}:{TESTS}", "TERM": "xterm-256color", "XDG_STATE_HOME": str(folder / "state")}
        self.child = subprocess.Popen(
            [sys.executable, "-m", "tests.cli.terminal.chat.scripted", *map(str, arguments)],
            stdin=self.slave,
            stdout=stdout or self.slave,
            stderr=self.slave,
            cwd=folder,
            env=inherited | own | environment,
            start_new_session=True,
        )

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """Wait until the text of the scrollback and the screen holds `pattern`."""
        while not re.search(pattern, text := "\n".join(self.screen.rows()), re.DOTALL):
            assert select.select([self.master], [], [], HANG_SECONDS)[0], text
            data = os.read(self.master, 1 << 16)
            self.output += data
            self.screen.feed(data)

    def say(self, keys, then):
        """Type, and wait for `then` and an empty prompt."""
        self.type(keys)
        self.expect(rf"{then}[^>]*\n>\Z")

    def questions(self):
        """The user's messages in the latest prompt."""
        prompt = json.loads((self.folder / "prompts.jsonl").read_text().splitlines()[-1])
        return re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", prompt, re.DOTALL)

    def leave(self, keys="\x04"):
        self.type(keys)
        assert self.child.wait(HANG_SECONDS) == 0
        assert self.modes() == self.first_modes

    def close(self):
        self.child.kill()
        self.child.wait()
        os.close(self.master)
        os.close(self.slave)
