"""Whether the job gets anywhere: its steps, its slow ranks, its slowdowns and its warnings."""
