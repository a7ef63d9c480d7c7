"""Carries batches from workers to the main process, in shared memory that is used again.

torch maps fresh shared memory for every batch, and the page faults cost more than the reading. Here
each worker keeps a few blocks, which both processes map once. A batch travels as a small pickle
that refers to them. The first byte of a block is set while the main process has a tensor on it.

A block is a file with no name, so nothing is left behind however a process ends. Its descriptor
goes through a socket, just before the first batch that uses it.
"""

from __future__ import annotations

import array
import errno
import io
import itertools
import math
import os
import pickle
import socket
import uuid
import weakref
from collections import Counter
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from ..batch import memory
from ..read.buffers import nameless_file
from ..storage import fork
from ..tensors import is_plain

_HEADER_BYTES = 4096
_ALIGNMENT = 64
_LEAST_SHARED_BYTES = 16 << 10  # smaller tensors travel in the pickle itself
_MOST_BLOCKS = 64
_MOST_IDLE_BATCHES = 32
# So many free blocks do not count as idle while batches would fit them. They are needed whenever
# the training loop falls behind, and making a block takes longer than filling it several times.
_SPARE_BLOCKS = 3
_HEADROOM = 1.125  # so that the next batch fits too, if batches vary a little

_Bytes = NDArray[np.uint8]


class _Block:
    def __init__(self, number: int, size: int) -> None:
        self.number, self.size, self.last_batch = number, size, 0
        try:
            self.descriptor: int | None = nameless_file(_HEADER_BYTES + size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"A worker cannot get {size:,} bytes of shared memory: {error.strerror}. Lower "
                "`batch_size` or `prefetch_factor`, or use `num_workers=0`.",
            ) from None
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self.bytes: _Bytes = _core.map_shared(self.descriptor, _HEADER_BYTES + size)
        self.start = self.bytes.ctypes.data + _HEADER_BYTES
        self.lease: Callable[[], Any] = lambda: None  # dies with the worker's last view of it

    def sent(self) -> None:
        self._close()
        self.descriptor = None


def _lease(block: _Bytes) -> _Bytes:
    """An array that every view of it keeps alive. NumPy would skip a plain slice for its base."""
    return np.asarray(block.data[_HEADER_BYTES:])


class Sender:
    """A worker's end. Each worker has its own copy."""

    def __init__(self, channel: str, outlet: socket.socket) -> None:
        self._channel, self._outlet = channel, outlet
        self._blocks: list[_Block] = []
        self._numbers, self._batches = itertools.count().__next__, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, (self._channel, self._outlet)

    def _take(self, size: int) -> tuple[_Block, _Bytes]:
        free = [each for each in self._blocks if not each.bytes[0] and each.lease() is None]
        fitting = [each for each in free if size <= each.size <= 2 * size]
        fitting.sort(key=lambda each: each.size)
        if not fitting:
            fitting.append(_Block(self._numbers(), int(size * _HEADROOM)))
            self._blocks += fitting
        for each in fitting[: 1 + _SPARE_BLOCKS]:
            each.last_batch = self._batches
        lease = _lease(fitting[0].bytes)
        fitting[0].lease = weakref.ref(lease)
        return fitting[0], lease

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        unsent = sum(block.descriptor is not None for block in self._blocks)
        if size < _LEAST_SHARED_BYTES or unsent >= _MOST_BLOCKS:
            return memory.private(shape, dtype)
        return np.ndarray(shape, dtype, self._take(size)[1])

    def _send(self, blocks: list[_Block]) -> list[tuple[int, int, Any]]:
        """It never waits, because the main process may have stopped reading. What the socket has no
        room for is returned, and the main process fetches it as it does torch's own tensors."""
        labels = pickle.dumps((os.getpid(), [(each.number, each.size) for each in blocks]))
        descriptors = array.array("i", [each.descriptor or 0 for each in blocks])
        try:
            if blocks:
                self._outlet.sendmsg(
                    [labels],
                    [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)],
                    socket.MSG_DONTWAIT,
                )
        except OSError:
            return [(each.number, each.size, DupFd(each.descriptor or 0)) for each in blocks]
        return []

    def pack(self, batch: Any) -> _Parcel:
        packer = _Packer([each for each in self._blocks if each.lease() is not None])
        packer.dump(batch)
        used, spills = packer.used, {}
        for group, tensors in packer.spilled.items():
            spill, lease = self._take(packer.spilled_bytes[group])
            used.add(spill)
            spills[group] = spill.number
            for tensor, offset, strides in tensors:
                _tensor(lease, offset, tensor.dtype, tensor.shape, strides).copy_(tensor)
        # Forgetting a block unmaps it here. A batch that the user keeps stays mapped over there.
        self._batches += 1
        idle = self._batches - _MOST_IDLE_BATCHES
        forgotten = [each for each in self._blocks if each.last_batch < idle and each not in used]
        self._blocks = [each for each in self._blocks if each not in forgotten]
        late = self._send([each for each in used if each.descriptor is not None])
        for block in used:
            block.sent()
            block.bytes[0] = 1
        numbers = [each.number for each in used], [each.number for each in forgotten]
        return _Parcel(self._channel, os.getpid(), *numbers, spills, late, packer.stream.getvalue())


def _tensor(data: _Bytes, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> Any:
    """Its storage holds its own bytes only, because `torch.save` would write all of it."""
    count = math.prod(shape)
    if strides is not None:
        count = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.from_numpy(data[offset : offset + count * dtype.itemsize]).view(dtype)
    return flat.view(shape) if strides is None else flat.as_strided(shape, strides)


def _shared(block: int, *place: Any) -> Any:
    """Stands in a pickle for a tensor in a block. `_Unpacker` puts its own method in its place."""
    raise AssertionError("only a parcel's own unpickler can find its blocks")


def _inline(data: bytearray, dtype: torch.dtype, shape: Any) -> Any:
    return _tensor(np.frombuffer(data, np.uint8), 0, dtype, shape, None)


class _Packer(ForkingPickler):
    """Refers to the tensors that lie in a block, and lists the large ones that must be copied."""

    def __init__(self, blocks: list[_Block]) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, pickle.HIGHEST_PROTOCOL)
        # A block that is still on loan holds an earlier batch, which this one must not share.
        self._blocks = [block for block in blocks if not block.bytes[0]]
        self.used: set[_Block] = set()
        # Tensors of about one size share a block, so that keeping a small one holds no large one.
        # Each such group has a negative number, which stands for its block in the pickle.
        self.spilled: dict[int, list[tuple[torch.Tensor, int, Any]]] = {}
        self.spilled_bytes: Counter[int] = Counter()

    def reducer_override(self, value: Any) -> Any:
        if not is_plain(value) or vars(value) or value.is_shared():
            return NotImplemented
        tensor, shape = value.resolve_conj().resolve_neg(), tuple(value.shape)
        for block in self._blocks if tensor.numel() else ():
            if 0 <= (offset := tensor.data_ptr() - block.start) < block.size:
                self.used.add(block)
                return _shared, (block.number, offset, tensor.dtype, shape, tensor.stride())
        if tensor.nbytes < _LEAST_SHARED_BYTES:
            data = bytearray(tensor.nbytes)
            _inline(data, tensor.dtype, shape).copy_(tensor)
            return _inline, (data, tensor.dtype, shape)
        # A tensor without gaps, as in channels-last format, keeps its strides.
        strides = torch.empty_like(tensor, device="meta").stride()
        offset = self.spilled_bytes[group := -tensor.nbytes.bit_length()]
        self.spilled.setdefault(group, []).append((tensor, offset, strides))
        self.spilled_bytes[group] += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return _shared, (group, offset, tensor.dtype, shape, strides)


class _Parcel:
    """Unpickling it gives the batch."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._parts


class _Unpacker(pickle.Unpickler):
    leases: dict[int, _Bytes]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _shared.__name__):
            leases = self.leases  # not `self`, which would make a cycle that holds the blocks
            return lambda block, *place: _tensor(leases[block], *place)
        return super().find_class(module, name)


def _release(block: _Bytes, forks: tuple[int, int]) -> None:
    # A child that was forked in the meantime may still have the batch, so it must never change.
    if forks == fork.forks():
        block[0] = 0


class Receiver:
    """The main process's end, for one set of workers."""

    def __init__(self) -> None:
        self._inlet, outlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end in (self._inlet, outlet):
            end.setblocking(True)  # whatever the default timeout is
            weakref.finalize(self, end.close)
        self._blocks: dict[int, dict[int, _Bytes]] = {}  # by the worker's process and by number
        _RECEIVERS[channel := uuid.uuid4().hex] = self
        self.sender = Sender(channel, outlet)

    def _receive(self) -> None:
        labels, descriptors, flags, _ = socket.recv_fds(self._inlet, 1 << 16, 2 * _MOST_BLOCKS)
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, "A batch cannot be received. Raise `ulimit -n`.")
            worker, blocks = pickle.loads(labels)
            for (number, size), descriptor in zip(blocks, descriptors, strict=True):
                mapped = _core.map_shared(descriptor, _HEADER_BYTES + size)
                self._blocks.setdefault(worker, {})[number] = mapped
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def unpack(
        self,
        worker: int,
        used: list[int],
        forgotten: list[int],
        spills: dict[int, int],
        late: list[tuple[int, int, Any]],
        data: bytes,
    ) -> Any:
        blocks = self._blocks.setdefault(worker, {})
        for number, size, handle in late:
            with open(handle.detach(), "rb", 0) as file:
                blocks[number] = _core.map_shared(file.fileno(), _HEADER_BYTES + size)
        while not all(number in blocks for number in used):
            self._receive()
        unpacker = _Unpacker(io.BytesIO(data))
        unpacker.leases = {number: _lease(blocks[number]) for number in used}
        for number in used:
            release = weakref.finalize(
                unpacker.leases[number], _release, blocks[number], fork.forks()
            )
            release.atexit = False
        unpacker.leases |= {group: unpacker.leases[number] for group, number in spills.items()}
        for number in forgotten:
            blocks.pop(number, None)
        return unpacker.load()


_RECEIVERS: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()


def _unpack(channel: str, *parts: Any) -> Any:
    receiver = _RECEIVERS.get(channel)  # torch's pinning thread may outlive it for a moment
    return receiver and receiver.unpack(*parts)
