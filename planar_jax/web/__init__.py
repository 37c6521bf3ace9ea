"""The plan editor: the browser draws and reports clicks, and this package measures."""
