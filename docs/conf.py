"""Build the manual with ``sphinx-build docs site --fail-on-warning``. A broken link is a warning."""

import os

import stoker

os.environ.setdefault("DGLBACKEND", "pytorch")  # Or importing DGL writes a file into the home folder.

project = "stoker"
release = stoker.__version__
html_title = "stoker"
html_theme = "furo"
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["tables.css"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
nitpicky = True
nitpick_ignore_regex = [("py:class", r"stoker\.(graph\.plan|explain\.[a-z.]+)\.\w+")]  # The types of fields.
myst_heading_anchors = 3
suppress_warnings = ["myst.domains"]  # About sphinx-argparse's own code, not about a page.
smartquotes = False  # It would turn the two hyphens of a flag into a dash.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries = False
