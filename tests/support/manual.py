"""The README and the pages under docs/, and a reader who tries their code blocks.

docs/testing.md says what is done with each kind of block.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests import ROOT
from tests.support.launcher import Lab

TIMEOUT = 120  # seconds; only a failing test waits that long

DATA = {"csv", "json", "toml"}
LANGUAGES = {"console", "diff", "python", "sh", "text", *DATA}

# These would install, build or test. They are never run, so test_docs.py must list each.
TOOL = re.compile(r"^(?:make|pip|pytest|mpirun|mpiexec)\b.*\n", re.M)

_PLACES = {
    "slurm": r"\b(srun|sbatch|salloc|scontrol)\b|#SBATCH|engine\W+slurm",
    "ray": r"engine\W+ray|^ray ",
    "hosts": r"RINGWAY_ADDRESS|# on node",
}

# Each block gets globals of its own, so that it must import what it uses.
_ONE_BY_ONE = """\
import runpy, sys
for name in sys.argv[1:]:
    runpy.run_path(name, run_name="__main__")
"""


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # that of its opening fence
    language: str
    code: str
    file: str | None  # the name under which a reader saves it

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def place(self):
        """Where it must run: "here", or on test hosts."""
        runs = self.language in ("console", "python", "sh") and not self.file
        needs = (name for name, sign in _PLACES.items() if re.search(sign, self.code, re.M))
        return next(needs, "here") if runs else "here"

    @property
    def is_for_ranks(self):
        is_program = self.language == "python" and not self.file
        return is_program and re.search(r"ringway\.init\(|^import torch", self.code, re.M)

    @property
    def program(self):
        """Its code, on the lines that it has in the page."""
        return "\n" * self.line + self.code

    @property
    def script(self):
        """Its shell commands, without the output that it shows."""
        if self.language == "sh":
            return self.code
        return "\n".join(re.findall(r"^\$ (.*)", self.code, re.M))


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.name
        self.tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        self.blocks, self.spans, self.links, self.anchors = [], [], [], set()
        for before, token in zip([None, *self.tokens], self.tokens, strict=False):
            if token.type in ("fence", "code_block"):
                self.blocks.append(self._block(token))
            parts = token.children or []
            self.spans += [part.content for part in parts if part.type == "code_inline"]
            self.links += [p.attrs[key] for p in parts for key in ("href", "src") if key in p.attrs]
            if parts and before.type == "heading_open":
                title = "".join(part.content for part in parts).lower()
                self.anchors.add(re.sub(r"[^\w -]", "", title).replace(" ", "-"))

    def _block(self, token):
        language, code, file = token.info, token.content, None
        if language == "diff":
            lines = code.splitlines()
            language, code = "python", "".join(f"{x[1:]}\n" for x in lines if x[:1] != "-")
        if language in DATA:
            names = [span for span in self.spans if re.fullmatch(rf"\w+\.{language}", span)]
            assert names, f"{self.name} does not name the file at line {token.map[0] + 1}"
            file = names[-1]
        elif named := re.match(r"# (\w+\.py)\n", code):
            file = named[1]
        return Block(self.path, token.map[0] + 1, language, code, file)


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]


def commands(script):
    """The words of each simple command in a script, less the variables that it sets."""
    script = re.sub(r"(^|\s)#.*|\d>&\d|\\\n", " ", script)
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();|&<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
    found = [[]]
    for word in lexer:
        if word and not word.strip(lexer.punctuation_chars):
            found.append([])
        elif found[-1] or not re.match(r"\w+=", word):
            found[-1].append(word)
    return [words for words in found if words]


class Reader(Lab):
    """Works in a folder, with a home and a queue of its own, and with `ringway` on the PATH."""

    def __init__(self, folder):
        super().__init__(folder, TIMEOUT)
        self.env = {name: value for name, value in self.env.items() if not name.startswith("XDG_")}
        self.env |= {
            "HOME": str(folder),
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # or matplotlib lists all fonts anew
            "PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}",
            "RINGWAY_STATE_DIR": str(folder / "state"),
            "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin, in every process
        }

    def save(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)

    def type_in(self, block, enter=(), env=()):
        self._succeed(block, self._bash(block.code, enter, env))

    def type_in_on_each(self, block, hosts):
        """A line that ends with "# on node1" is for that host alone."""
        shells = []
        for host in hosts:
            own = re.sub(rf"^.*# on (?!{host.name}$)node\d$", "", block.code, flags=re.M)
            shells.append(self._bash(own, host.enter))
        for shell in shells:
            self._succeed(block, shell)

    def run_as_one_job(self, blocks, ranks, enter=()):
        names = [f"line_{block.line}.py" for block in blocks]
        for name, block in zip(names, blocks, strict=True):
            self.save(name, block.program)
        run = ["ringway", "run", "-n", str(ranks), "--", "python", "-c", _ONE_BY_ONE]
        self._succeed(blocks[0].page.name, self.popen([*enter, *run, *names], text=True))

    def _bash(self, script, enter, env=()):
        bash = ["bash", "-euxo", "pipefail", "-c", TOOL.sub("", script)]
        return self.popen([*enter, *bash], env, text=True)

    def _succeed(self, what, process):
        out, err = process.communicate(timeout=TIMEOUT)
        assert process.returncode == 0, f"{what}\n{out}{err}"
