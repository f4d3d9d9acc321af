"""Notifications: the record's events, sent to people who are not watching. Only a job that asks for them loads this."""
