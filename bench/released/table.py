"""Every released module and name that our own code no longer has in that place."""

from bench.released import table_0_1, table_0_2, table_running

MOVED = table_0_1.MOVED | table_0_2.MOVED
RENAMED = table_0_1.RENAMED | table_0_2.RENAMED | table_running.RENAMED
MEMBERS = table_0_2.MEMBERS
