"""Sees where each child is, through its probe, /proc and py-spy."""
