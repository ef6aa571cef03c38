"""stoker.map beside datasets.map."""
