"""XGBoost's own tracker protocol, as a second server on the same core."""
