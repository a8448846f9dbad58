"""Gets a plan's jobs done: the coordinator, the executors, and one block's job."""
