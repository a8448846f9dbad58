"""MkDocs hooks that make the manual's links work on the site as they do in the repository.

A page may link to any file or folder of the repository by its relative path. Each target outside docs/ gets a copy on
the site, under repository/, and the link is pointed at that copy.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
COPIES = "repository/"
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_config(config):
    """Gives headings the anchors that GitHub gives them, which keep repeated hyphens."""
    config.mdx_configs.setdefault("toc", {})["slugify"] = lambda text, _: anchor(text)


def on_files(files, config):
    """Adds a copy of everything outside docs/ that the manual links to, directly or through another Markdown file."""
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        for link in RELATIVE_LINK.findall(page.content_string):
            target = _target(page, link)
            uri = _site_uri(target)
            # A missing target is left for MkDocs to report.
            if not uri.startswith(COPIES) or files.get_file_from_path(uri) or not (ROOT / target).exists():
                continue
            copy = File.generated(config, uri, content=_content(target), inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(copy)
            if target.endswith(".md") or (ROOT / target).is_dir():
                unread.append(copy)
    return files


def on_page_markdown(markdown, page, **_):
    """Points each relative link of a page at its target's place on the site."""
    if page.file.src_uri.endswith(".source.md"):
        return markdown

    def on_site(link):
        return posixpath.relpath(_site_uri(_target(page.file, link[0])), posixpath.dirname(page.file.src_uri) or ".")

    return RELATIVE_LINK.sub(on_site, markdown)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _target(page, link):
    """The path in the repository that a link on this page leads to."""
    path = page.src_uri.removeprefix(COPIES) if page.src_uri.startswith(COPIES) else f"docs/{page.src_uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _site_uri(target):
    """Where a path of the repository lies among the site's files."""
    if target.startswith("docs/"):
        return target.removeprefix("docs/")
    if (ROOT / target).is_dir():
        return f"{COPIES}{target}/index.md"
    return COPIES + target if target.endswith((".md", ".ipynb")) else f"{COPIES}{target}.source.md"


def _content(target):
    """A folder becomes a list of its source files, and source code a listing. Markdown and notebooks are unchanged."""
    path = ROOT / target
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if file.suffix in (".py", ".toml"))
        return f"# {target}\n\n" + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    return text if path.suffix in (".md", ".ipynb") else f"# `{target}`\n\n`````{path.suffix[1:]}\n{text}`````\n"
