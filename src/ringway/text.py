"""Makes text from users and their files safe to print."""


def printable(text: object) -> str:
    """Escape control codes, which a terminal would act on, and bytes that were not UTF-8."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
