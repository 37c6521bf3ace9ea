"""Reading and writing files, tables, archives, work directories and `gs://` paths."""
