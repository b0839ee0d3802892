"""Sphinx's settings. `make docs` builds the site."""

import importlib.metadata

project = "jzch"
release = importlib.metadata.version("jzch")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
default_role = "literal"  # Docstrings mark code as Markdown does.

html_theme = "sphinx_book_theme"
html_title = "jzch"
html_show_copyright = False
html_theme_options = {"use_download_button": False, "show_toc_level": 2}
