"""Tests of this machine, which run before it joins a generation."""
