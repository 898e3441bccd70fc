"""Annotations mean the same on every Python, whichever one runs the tests."""

import ast
from pathlib import Path

import ringway


def hidden_names(kind):
    """From Python 3.14, a field's annotation is evaluated late, among the class's attributes."""
    fields = [node for node in kind.body if isinstance(node, ast.AnnAssign)]
    # Without slots, which a base such as msgspec's may bring, only a default makes an attribute.
    slots = kind.bases or any("slots" in ast.unparse(one) for one in kind.decorator_list)
    attributes = {field.target.id for field in fields if slots or field.value}
    attributes |= {node.name for node in kind.body if isinstance(node, ast.FunctionDef)}
    used = (node for field in fields for node in ast.walk(field.annotation))
    return {node.id for node in used if isinstance(node, ast.Name)} & attributes


def test_no_attribute_hides_a_name_from_a_fields_annotation():
    hidden = {
        f"{path.name}: {node.name}.{name}"
        for path in Path(ringway.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
        for name in hidden_names(node)
    }
    assert not hidden
