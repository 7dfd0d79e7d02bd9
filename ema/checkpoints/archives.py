"""The zip archives of `torch.save`: where their tensors' bytes lie, and their checksums."""

import io
import struct
import sys
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

_LOCAL_HEADER, _CENTRAL_HEADER, _CRC_AT = 30, 46, 16  # from the zip format


class FileSlice(io.RawIOBase):
    """A stretch of a file as a file, since a distributed checkpoint puts archives in a row."""

    def __init__(self, path: Path, start: int, length: int, mode: str = "rb") -> None:
        self._file: Any = path.open(mode)
        self._start, self._length = start, length
        self._file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = max(0, (0, self.tell(), self._length)[whence] + offset)
        return self._file.seek(self._start + position) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._length - self.tell())])

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()


def is_uncompressed(path: Path) -> bool:
    """Whether it is a zip archive with nothing compressed, as `torch.save` writes one."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def can_map(path: Path) -> bool:
    """Whether its tensors' bytes can be used where they lie. Any other file torch loads whole."""
    return is_uncompressed(path) and byte_order(path) == sys.byteorder


def byte_order(file: Any) -> str:
    """That of the machine that saved it. Like torch, this takes "little" if it is not recorded."""
    with zipfile.ZipFile(file) as archive:
        records = [name for name in archive.namelist() if name.partition("/")[2] == "byteorder"]
        if not records:
            return "little"
        entry = archive.getinfo(records[0])
        del entry.CRC  # so that it is not checked: torch can be told to leave checksums out
        return archive.read(entry).decode()


def first_storage(file: Any) -> int:
    """The offset of the first tensor's bytes in the archive; 0 if it has none."""
    with zipfile.ZipFile(file) as archive:
        stored = (entry for entry in archive.infolist() if _is_storage(entry))
        first = min(stored, key=lambda entry: entry.header_offset, default=None)
    return _data_offset(file, first) if first else 0


def update_checksums(file: Any) -> None:
    """Call this once the tensors are written, since `skip_data` leaves their checksums wrong.

    torch ignores them, but Python's `zipfile` and `unzip` would refuse the file.
    """
    with zipfile.ZipFile(file) as archive:
        entries, position = archive.infolist(), archive.start_dir
    for entry in entries:
        if _is_storage(entry):
            file.seek(_data_offset(file, entry))
            checksum = 0
            for left in range(entry.file_size, 0, -(1 << 20)):
                checksum = zlib.crc32(file.read(min(left, 1 << 20)), checksum)
            file.seek(position + _CRC_AT)
            file.write(struct.pack("<I", checksum))
        file.seek(position + 28)  # the lengths of its name, its extra field and its comment
        position += _CENTRAL_HEADER + sum(struct.unpack("<3H", file.read(6)))


def _is_storage(entry: zipfile.ZipInfo) -> bool:
    return entry.file_size > 0 and entry.filename.partition("/")[2].startswith("data/")


def _data_offset(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset + 26)  # the lengths of its name and its extra field
    return entry.header_offset + _LOCAL_HEADER + sum(struct.unpack("<2H", file.read(4)))
