"""The log's rows, its file, its reader, and the interface of sinks. Reading needs no torch."""
