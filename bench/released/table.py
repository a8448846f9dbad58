"""Every released module and name that our own code no longer has in that place."""

from bench.released import table_0_1, table_0_2, table_models

MOVED = table_0_1.MOVED | table_0_2.MOVED
RENAMED = table_0_1.RENAMED | table_0_2.RENAMED | table_models.RENAMED
MEMBERS = table_0_2.MEMBERS | table_models.MEMBERS
