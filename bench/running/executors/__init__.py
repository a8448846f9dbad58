"""Ways to get an experiment's unfinished jobs done. All of them meet in the store."""
