"""The hardware, files and processes that everything else runs on."""
