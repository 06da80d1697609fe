"""A walk of the manual, as a reader who tries it small would type it."""

import io
import os
import re
import shlex
import subprocess
from contextlib import chdir, redirect_stdout

from testing.helpers import ROOT, command_here, write

_COMMAND = re.compile(r"(?ms)^[^\n]*<<'END'\n.*?^END$|^[^\n]+")


class Walk:
    """The commands of a page, with the changes of its last table. A test must account for each."""

    def __init__(self, name, folder):
        self.text, self.folder = (ROOT / f"docs/walks/{name}.md").read_text(), folder
        script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", self.text))
        self.at_full_size = _COMMAND.findall(script)
        for old, new in re.findall(r"(?m)^\| `(.+)` \| `(.+)` \|$", self.text.partition("| In place of |")[2]):
            assert old in script, f"The page has no '{old}' to replace."
            script = script.replace(old, new)
        self.left = _COMMAND.findall(script)

    def take(self, start):
        """The next command that starts so."""
        found = [one for one in self.left if one.startswith(start)]
        assert found, f"No command starts with '{start}': {self.left}"
        self.left.remove(found[0])
        return found[0]

    def shell(self, start, **environment):
        """What the command prints, in a shell."""
        arguments = ["bash", "-ec", self.take(start)]
        options = {"cwd": self.folder, "env": os.environ | environment, "timeout": 600}
        result = subprocess.run(arguments, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def here(self, verb):
        """What `orchestrator VERB ...` prints, in this process, which has imported torch already."""
        _, *arguments = shlex.split(self.take(f"orchestrator {verb} "))
        with chdir(self.folder), redirect_stdout(io.StringIO()) as printed:
            status = command_here(*arguments)
        assert status == 0, printed.getvalue()
        return printed.getvalue()

    def job_at_full_size(self, name):
        """The job file as the page has it, without the changes."""
        [command] = [one for one in self.at_full_size if one.startswith(f"cat > {name} ")]
        return write(self.folder / "full-size" / name, "\n".join(command.splitlines()[1:-1]))
