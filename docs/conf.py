"""Sphinx's settings. `make docs` builds the site."""

import importlib.metadata
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "extensions"))
os.environ["KERAS_BACKEND"] = "jax"
os.environ["KERAS_HOME"] = str(Path(__file__).parents[1] / "build/keras")

project = "jzch"
release = importlib.metadata.version("jzch")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
extensions += ["reference"]
copybutton_exclude = ".linenos, .gp, .go"  # Prompts and outputs.
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 110
smartquotes_action = "D"  # No curled quotes: in a docstring, "mean" is a value to type.
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_param = False  # Or "a, b: ..." would be said twice.
napoleon_custom_sections = [("Attributes", "params_style")]
default_role = "literal"  # Docstrings mark code as Markdown does.

html_theme = "sphinx_book_theme"
html_title = "jzch"
html_show_copyright = False
html_theme_options = {"use_download_button": False, "show_toc_level": 2, "navbar_persistent": []}
html_static_path = ["static"]
html_css_files = ["sizes.css"]
