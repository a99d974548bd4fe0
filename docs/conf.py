"""Sphinx's settings. `make docs` takes the repository as the source, so that links work as they do in a clone."""

from mpigpushare import __version__

project, release = "mpigpushare", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "docs/*"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
default_role = "py:obj"
smartquotes = False  # the quotes in docstrings are Python's
html_theme = "nature"

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
