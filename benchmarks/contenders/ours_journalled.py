from benchmarks.contenders.ours import FLAGS, Member, serve

__all__ = ["Member", "serve"]

FLAGS.append("--state=journal")
