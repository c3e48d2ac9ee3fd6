// NumPy's .npz archives of C-contiguous arrays, scalars and strings.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "bytes.hpp"
#include "zip.hpp"

namespace rfmatch {

using Shape = std::vector<std::int64_t>;
inline constexpr std::int64_t ANY_SIZE = -1;

// Returns NumPy's type string of `Element`, such as "<f4".
template <typename Element>
std::string get_dtype() {
    const char kind = std::is_same_v<Element, bool>       ? 'b'
                      : std::is_floating_point_v<Element> ? 'f'
                      : std::is_signed_v<Element>         ? 'i'
                                                          : 'u';
    return std::string{sizeof(Element) == 1 ? '|' : '<', kind} + std::to_string(sizeof(Element));
}

// Every method throws FormatError if the archive is corrupt, or an array is missing or has another type or shape.
class NpzReader {
public:
    explicit NpzReader(std::string archive);
    NpzReader(const NpzReader&) = delete;
    NpzReader& operator=(const NpzReader&) = delete;

    bool has_array(const std::string& name) const { return arrays_.count(name) > 0; }
    const Shape& get_shape(const std::string& name) const { return find_array(name).shape; }

    // Returns the array `name` of `Element`, as a vector of `Row`. An axis of `shape` may be ANY_SIZE.
    template <typename Element, typename Row = Element>
    std::vector<Row> read_array(const std::string& name, const Shape& shape) const {
        const auto data = get_data(name, get_dtype<Element>(), shape);
        std::vector<Row> rows(data.size() / sizeof(Row));
        data.copy(reinterpret_cast<char*>(rows.data()), rows.size() * sizeof(Row));
        return rows;
    }

    std::int64_t read_integer(const std::string& name) const { return read_array<std::int64_t>(name, {})[0]; }

    // Returns a Unicode scalar in UTF-8.
    std::string read_string(const std::string& name) const;

    // Returns a view of the bytes of the array `name`, which has the type string `dtype`.
    std::string_view get_data(const std::string& name, const std::string& dtype, const Shape& shape) const;

private:
    struct StoredArray {
        std::string dtype;
        Shape shape;
        std::string_view data;
    };
    static StoredArray parse_npy(std::string_view content);
    const StoredArray& find_array(const std::string& name) const;

    std::list<std::string> storage_;
    std::map<std::string, StoredArray> arrays_;
};

// Writes an archive that replaces `path` in `commit`. Every method throws std::system_error.
class NpzWriter {
public:
    explicit NpzWriter(const std::filesystem::path& path) : zip_(path) {}

    // Adds the bytes of `rows` as an array of `Element` and `shape`.
    template <typename Element, typename Row>
    void add_array(const std::string& name, const std::vector<Row>& rows, const Shape& shape) {
        add_data(name, get_dtype<Element>(), shape, {as_bytes(rows)});
    }

    template <typename Element>
    void add_scalar(const std::string& name, Element value) {
        add_data(name, get_dtype<Element>(), {}, {pack_values(value)});
    }

    // Adds a Unicode scalar from UTF-8 `text`.
    void add_string(const std::string& name, const std::string& text);

    // Adds an array with the type string `dtype`, whose bytes are the concatenation of `chunks`.
    void add_data(const std::string& name, const std::string& dtype, const Shape& shape,
                  std::vector<std::string_view> chunks);

    void commit() { zip_.commit(); }

private:
    ZipWriter zip_;
};

}  // namespace rfmatch
