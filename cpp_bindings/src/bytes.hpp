// Little-endian fields of binary files, which is the byte order of every supported target.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace rfmatch {

// A file's content is invalid. The caller adds the file's name, and rethrows it as a public error.
struct FormatError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Returns `size` bytes of `bytes` from `offset`. Throws FormatError if they are out of range.
inline std::string_view slice_bytes(std::string_view bytes, std::uint64_t offset, std::uint64_t size) {
    if (offset > bytes.size() || size > bytes.size() - offset) throw FormatError("it is truncated");
    return bytes.substr(offset, size);
}

template <typename Vector>
std::string_view as_bytes(const Vector& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0])};
}

template <typename Value>
Value read_value(std::string_view bytes, std::uint64_t offset) {
    Value value;
    std::memcpy(&value, slice_bytes(bytes, offset, sizeof(value)).data(), sizeof(value));
    return value;
}

// Returns the bytes of `values` with no padding between them.
template <typename... Values>
std::string pack_values(Values... values) {
    std::string bytes;
    (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
    return bytes;
}

}  // namespace rfmatch
