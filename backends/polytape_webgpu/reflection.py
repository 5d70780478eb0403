"""Helpers for plugins that parse WGSL."""

import re

__all__ = ["without_comments"]

_IN_CODE = re.compile(r"/\*|//[^\n\v\f\r\x85\u2028\u2029]*")
_IN_COMMENT = re.compile(r"/\*|\*/")


def without_comments(source: str) -> str:
    """Replace the comments, which can nest, by spaces. All other text keeps its position.

    Example:
        >>> from polytape_webgpu.reflection import without_comments
        >>> without_comments("a /* b */ c").split()
        ['a', 'c']
    """
    pieces, position, depth = [], 0, 0
    while found := (_IN_COMMENT if depth else _IN_CODE).search(source, position):
        text = source[position : found.start()]
        pieces += [_blank(text) if depth else text, _blank(found[0])]
        position, depth = found.end(), depth + {"/*": 1, "*/": -1}.get(found[0], 0)
    return "".join(pieces) + source[position:]


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)
