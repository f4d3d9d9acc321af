"""XGBoost's own tracker protocol, as a second front door on the same core."""
