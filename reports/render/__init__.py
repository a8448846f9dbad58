"""One file for each format, and the tables and notes that they share."""
