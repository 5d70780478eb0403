"""MkDocs hooks that add the README and the changelog, and adapt links to the site."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
_ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`\n]*`|\[(?P<text>[^\]]*)\]\((?P<path>[\w./-]+)(?P<anchor>#[^)]*)?\)", re.DOTALL
)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in _ROOT_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(_ROOT / source)))


def on_page_markdown(markdown: str, page: Page, **kwargs: object) -> str:
    folder = posixpath.dirname(page.file.src_uri)
    source_folder = "" if page.file.src_uri in _ROOT_PAGES.values() else f"docs/{folder}"

    def adapt(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        path = posixpath.normpath(posixpath.join(source_folder, match["path"]))
        if path not in _ROOT_PAGES and not path.startswith("docs/"):
            # The site does not include the source code, so it gives the path instead of a link.
            is_named = match["text"].strip("`/") == path
            return match["text"] if is_named else f"{match['text']} (`{path}`)"
        target = posixpath.relpath(_ROOT_PAGES.get(path, path.removeprefix("docs/")), folder or ".")
        return f"[{match['text']}]({target}{match['anchor'] or ''})"

    return _CODE_OR_LINK.sub(adapt, markdown)
