"""grpcio, kept quiet. Everything imports it from here, because the variable counts only before the first import."""

import os

# gRPC's core writes to stderr on forks and failed handshakes, which we report ourselves. "NONE" would go too far:
# JAX reads this variable too, and would then crash without a word.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc as grpc
