"""How a launcher's seats are named and handed to its children."""


def seat_task_id(task_id: str, seats: int, index: int) -> str:
    return f"{task_id}/{index}" if task_id and seats > 1 else task_id


def seat_ticket(launcher_incarnation: str, rank: int) -> str:
    """Proves that a child may speak for `rank`, and reveals nothing about its siblings' tickets."""
    import hashlib  # A child never needs it.

    return f"{rank}:{hashlib.sha256(f'{launcher_incarnation}/{rank}'.encode()).hexdigest()[:32]}"


def ticket_rank(ticket: str) -> int | None:
    rank = ticket.partition(":")[0]
    return int(rank) if rank.isascii() and rank.isdigit() else None


def pack_seats(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def unpack_seats(data: bytes) -> int:
    return int.from_bytes(data, "little")


def seats_in(mask: int) -> list[int]:
    return [seat for seat, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]
