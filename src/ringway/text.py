"""Text from users and their files, made safe to show."""


def printable(text: object) -> str:
    """Spell out control codes, which a terminal would obey, and bytes that were not UTF-8."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
