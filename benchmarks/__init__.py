"""Us and the real peers, interleaved in one run. docs/performance.md has the method and the figures."""
