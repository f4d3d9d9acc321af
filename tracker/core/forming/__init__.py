"""Everything before a rank: who waits, when the group forms, and who gets which rank."""
