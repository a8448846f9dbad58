"""Our speed beside the unmodified AutoAttack library's, in one process with the same threads."""
