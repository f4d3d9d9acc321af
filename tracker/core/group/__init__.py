"""What a formed group shares: its seats, roster, collectives and store."""
