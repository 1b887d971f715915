"""Where the book's sources are."""

from pathlib import Path


def book_root() -> Path:
    """The checkout that this package lies in, or else the copy that a wheel carries."""
    package = Path(__file__).parents[1]
    return package / "_book" if (package / "_book" / "_toc.yml").exists() else package.parent
