"""One module for each format, and the tables, columns and notes that they share."""
