"""The drop-in for ``dgl.dataloading.DataLoader``."""

from stoker.graph.dgl_import import import_dgl

import_dgl()
