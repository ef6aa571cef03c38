"""Build the manual with ``sphinx-build docs site --fail-on-warning``. A broken link is a warning."""

import stoker

project = "stoker"
release = stoker.__version__
html_title = "stoker"
html_theme = "furo"
html_show_copyright = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
myst_heading_anchors = 3
pygments_style = "friendly"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = True
toc_object_entries = False
