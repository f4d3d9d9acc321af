"""Whether hosts can work together: what they are asked, and what follows from their answers."""
