"""Parses XML into elements that know their line, for errors. No entity is ever expanded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from ringway.files import FileError

_MAX_DEPTH = 32
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)


@dataclass(eq=False)
class Element:
    """An XML element, with its file and line."""

    tag: str
    attributes: dict[str, str]
    path: str
    line: int
    children: list["Element"] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        """Return the direct children with this tag."""
        return [child for child in self.children if child.tag == tag]

    def below(self, tag: str) -> Iterator["Element"]:
        """Yield the descendants with this tag, at any depth."""
        for child in self.children:
            if child.tag == tag:
                yield child
            yield from child.below(tag)

    def get(self, name: str) -> str:
        return self.attributes.get(name, "").strip()

    def number(self, name: str) -> int | None:
        """Return an attribute as an integer, or None if it is missing or empty."""
        text = self.get(name)
        if text and not re.fullmatch(r"-?\d{1,9}", text):
            raise self.error(f"{name}={text[:40]!r} is not a whole number")
        return int(text) if text else None

    def error(self, cause: str) -> FileError:
        return FileError(self.path, cause, self.line)


def parse(text: str, path: str, root: str) -> Element:
    """Return the element named `root`. Text around it, such as a shell prompt, is skipped."""
    # NCCL's own parser allows "--" in a comment, and so do files written for it.
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    if (at := text.find("<!DOCTYPE")) >= 0:
        raise FileError(path, "a DOCTYPE is not allowed", text.count("\n", 0, at) + 1)
    start = re.search(rf"<{root}\b", text)
    if start is None:
        raise FileError(path, f"there is no <{root}> element")
    body, end, _ = text[start.start() :].partition(f"</{root}>")

    parser = expat.ParserCreate()
    stack = [Element("", {}, path, 0)]

    def enter(tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, path, parser.CurrentLineNumber)
        if len(stack) > _MAX_DEPTH:
            raise element.error(f"elements are nested more than {_MAX_DEPTH} deep")
        stack[-1].children.append(element)
        stack.append(element)

    parser.StartElementHandler = enter
    parser.EndElementHandler = lambda _: stack.pop()
    try:
        parser.Parse("\n" * text.count("\n", 0, start.start()) + (body + end).rstrip(), True)
    except expat.ExpatError as error:
        cause = f"this is not valid XML: {expat.ErrorString(error.code)}"
        if not end and error.lineno > text.rstrip().count("\n"):
            cause = f"the file is cut off before </{root}>"
        raise FileError(path, cause, error.lineno) from None
    return stack[0].children[0]
