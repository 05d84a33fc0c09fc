"""ClickHouse's strings are bytes. These turn any bytes into text, and back into the same bytes."""


def decoded(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
