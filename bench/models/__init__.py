"""Loading classifiers, and the views of them that defences and attacks get."""
