"""A radix sort."""

from numpy import uint8, uint32, uint64

from runtime.backends.cpu.compiler import allocate_stack, kernel


@kernel
def sort_by_key(keys, indices, spare_indices):
    """Sort `indices` into `keys` by ascending key, stably. `keys` are unsigned, and have an even number of bytes."""
    offsets = allocate_stack(uint32, (256,))
    source = indices
    target = spare_indices
    for byte in range(keys.itemsize):
        shift = uint64(8 * byte)
        offsets.fill(0)
        for index in source:
            offsets[uint8(keys[index] >> shift)] += 1
        total = 0
        for digit in range(256):
            digit_count = offsets[digit]
            offsets[digit] = total
            total += digit_count
        for index in source:
            digit = uint8(keys[index] >> shift)
            target[offsets[digit]] = index
            offsets[digit] += 1
        source, target = target, source
