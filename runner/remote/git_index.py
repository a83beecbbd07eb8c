"""The paths in git's index file, for a machine that has a repository and no git. Pure."""

import struct


def paths_in(index: bytes, hash_size: int) -> list[bytes]:
    """Reads the format of `man gitformat-index`. Raises ValueError for any other."""
    try:
        signature, version, count = struct.unpack_from(">4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("its format is unknown")
        paths, at = [b""], 12
        for _ in range(count):
            flags_at = at + 40 + hash_size
            name_at, shared = flags_at + (4 if index[flags_at] & 0x40 else 2), b""
            if version == 4:  # a path is stored as how much of the last to drop, and a new end
                dropped, more = -1, True
                while more:
                    dropped = ((dropped + 1) << 7) | (index[name_at] & 0x7F)
                    more, name_at = index[name_at] > 0x7F, name_at + 1
                shared = paths[-1][: len(paths[-1]) - dropped]
            end = index.index(b"\0", name_at)
            paths.append(shared + index[name_at:end])
            at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
    except (struct.error, IndexError):
        raise ValueError("it is cut short") from None
    if index.startswith(b"link", at):
        raise ValueError("it is split")
    return paths[1:]
